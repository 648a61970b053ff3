"""Fuses consecutive small kernels into one launch, where launching them would take longer than running them.

  for block in range(grid of kernel 1): body of kernel 1
  for block in range(grid of kernel 2): body of kernel 2

Invariant: the fused kernel runs in one work-item and in the original order, so it needs no synchronization.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kernelpost_compiler.ir.builder import Builder
from kernelpost_compiler.ir.kernel import Allocate, Kernel, Statement, map_block
from kernelpost_compiler.ir.tensor import Tensor
from kernelpost_compiler.ir.values import Address, Buffer, Call, Load, Value, Var, make_rewriter, replace_operands
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Dispatch
from kernelpost_compiler.target import Target
from kernelpost_schemas.dtypes import DType

MAX_KERNELS = 8
"""The limit per fused kernel. A device's compiler takes longer for one long function than for its parts."""
MAX_STACK_BYTES = 3 * 2**19

type _ArraySlot = tuple[DType, int, int]
"""An array's type, its length, and its index among such arrays of its kernel. Fused kernels share equal slots."""


def fuse_dispatches(dispatches: Sequence[Dispatch], target: Target) -> list[Dispatch]:
    """Return `dispatches` with each run of launch-bound or single-block kernels fused."""
    sequences: list[list[Dispatch]] = []
    for dispatch in dispatches:
        if sequences and _can_fuse([*sequences[-1], dispatch], target):
            sequences[-1].append(dispatch)
        else:
            sequences.append([dispatch])
    return [
        sequence[0] if len(sequence) == 1 else _FusedKernelBuilder().build_dispatch(sequence) for sequence in sequences
    ]


def _assign_array_slots(kernel: Kernel) -> dict[Buffer, _ArraySlot]:
    seen, slots = Counter[tuple[DType, int]](), {}
    for array in (statement.buffer for statement in kernel.body if isinstance(statement, Allocate)):
        slots[array] = array.dtype, array.length, seen[array.dtype, array.length]
        seen[array.dtype, array.length] += 1
    return slots


def _is_single_threaded(dispatch: Dispatch) -> bool:
    blocks, *others = (*dispatch.grid, *dispatch.kernel.block)
    return set(others) == {1} and (blocks == 1 or dispatch.is_launch_bound)


def _can_fuse(sequence: Sequence[Dispatch], target: Target) -> bool:
    if len(sequence) > MAX_KERNELS or not all(map(_is_single_threaded, sequence)):
        return False
    slots = {slot for item in sequence for slot in _assign_array_slots(item.kernel).values()}
    stack = sum(dtype.itemsize * length for dtype, length, _ in slots)
    arguments = sum(len(item.tensors) + len(item.scalars) + 1 for item in sequence)
    return stack <= MAX_STACK_BYTES and 8 * arguments <= target.parameter_bytes


class _FusedKernelBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.parameters: dict[str, tuple[Buffer, Tensor]] = {}
        self.scalars: dict[Var, np.generic] = {}
        self.arrays: dict[_ArraySlot, Buffer] = {}
        self.written: set[str] = set()

    def build_dispatch(self, sequence: Sequence[Dispatch]) -> Dispatch:
        for dispatch in sequence:
            blocks = Var(DType.INT32, 1, self.make_name("blocks"))
            self.scalars[blocks] = np.int32(dispatch.grid[0])
            with self.emit_for("block", 0, blocks if dispatch.grid[0] > 1 else 1, unroll=1) as block:
                for statement in self._rename_statements(dispatch, block):
                    self.add(statement)
        buffers, tensors = zip(*self.parameters.values(), strict=True)
        name = f"chain_{sequence[-1].kernel.name}"
        kernel = Kernel(name, buffers, frozenset(self.written), tuple(self.scalars), (1, 1, 1), self.build_block())
        return Dispatch(kernel, (1, 1, 1), tensors, tuple(self.scalars.values()), 0, is_launch_bound=False)

    def _rename_statements(self, dispatch: Dispatch, block: Value) -> Sequence[Statement]:
        """Return the statements of a kernel with fresh names. Its parameters and arrays become those of the fused
        kernel.
        """
        kernel, buffers, names = dispatch.kernel, dict[Buffer, Buffer](), dict[str, str]()
        for old, tensor in zip(kernel.buffers, dispatch.tensors, strict=True):
            if tensor.name not in self.parameters:
                self.parameters[tensor.name] = replace(old, name=self.make_name(old.name)), tensor
            buffers[old] = self.parameters[tensor.name][0]
        self.written.update(new.name for old, new in buffers.items() if old.name in kernel.written)
        for old, slot in _assign_array_slots(kernel).items():
            if slot not in self.arrays:
                self.arrays[slot] = self.declare_array(old.name, old.dtype, old.length)
            buffers[old] = self.arrays[slot]

        def rename_variable(old: Var) -> Var:
            if old.name not in names:
                names[old.name] = self.make_name(old.name.rstrip("0123456789_"))
            return replace(old, name=names[old.name])

        def rewrite_value(old: Value, args: tuple[Value, ...]) -> Value:
            if isinstance(old, Call) and old.op == "blockIdx.x":
                return block.cast(old.dtype)
            new = rename_variable(old) if isinstance(old, Var) else replace_operands(old, args)
            return replace(new, buffer=buffers[new.buffer]) if isinstance(new, Load | Address) else new

        self.scalars.update(zip(map(rename_variable, kernel.scalars), dispatch.scalars, strict=True))
        body = tuple(statement for statement in kernel.body if not isinstance(statement, Allocate))
        return map_block(body, make_rewriter(rewrite_value), buffers.__getitem__)


def fuse_small_launches(lowering: LoweringContext) -> None:
    """Fuse the dispatches of `lowering`, unless its tensors are pooled."""
    if not lowering.memory.pooled:
        lowering.dispatches = fuse_dispatches(lowering.dispatches, lowering.target)
