"""The base of the scans that read each term once, on GPUs whose blocks can wait for each other.

    tile = atomic_add(counter, 1)                   # a small kernel has cleared the counter
    each warp scans its part of the tile, in registers
    carry = the total of the earlier tiles          # see `tile_totals`
    store(carry + (the earlier warps' total + prefixes))

Invariant: every run gives the same bits, and a float sum adds no term directly to the carry.
"""

from abc import ABC, abstractmethod

from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE
from kernelpost_compiler.backends.gpu.tile_totals import TileTotals
from kernelpost_compiler.emit.stages import Emitter
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.poly import ZERO, Poly
from kernelpost_compiler.ir.tensor import Scan
from kernelpost_compiler.ir.values import Value, where
from kernelpost_compiler.schedule.context import LoweringContext
from kernelpost_compiler.schedule.group import Group
from kernelpost_compiler.templates.scan import ScanLines
from kernelpost_schemas.dtypes import DType

THREADS = 256
WARPS = THREADS // WARP_SIZE
BYTES_PER_THREAD = 128
"""The registers in which a thread keeps its running totals until the carry is known."""


class ChainedScan(ScanLines, ABC):
    @classmethod
    def try_emit(cls, group: Group, lowering: LoweringContext) -> bool:
        intrinsics, target = lowering.intrinsics, lowering.target
        is_supported = intrinsics.can_wait_for_blocks and intrinsics.shuffle_width == WARP_SIZE
        if not is_supported or target.max_threads < THREADS or not isinstance(group.stages[0].body, Scan):
            return False
        scan = cls(group, lowering)
        if not scan.is_profitable():
            return False
        scan.emit()
        return True

    def __init__(self, group: Group, lowering: LoweringContext) -> None:
        super().__init__(group, lowering)
        self.group, self.terms_per_thread = group, BYTES_PER_THREAD // max(4, self.stage.dtype.itemsize)

    @abstractmethod
    def is_profitable(self) -> bool:
        """Return whether the lines have this template's layout, and `GpuScanTemplate` would read them twice."""

    @abstractmethod
    def emit(self) -> None: ...

    def start_kernel(self, totals: TileTotals) -> tuple[Poly, Poly]:
        """Open the scan kernel, and return the thread's index and the block's value of the tile counter."""
        emitter = self.emitter = Emitter(self.lowering, "scan", self.group, temporaries=[totals.state])
        thread, shared_task = emitter.emit_thread_index(), emitter.declare_array("task", DType.UINT32, 1, "shared")
        with emitter.emit_if(emitter.emit_index(thread).eq(0)):
            emitter.store_vector(shared_task, ZERO, totals.emit_next_tile(), 1)
        emitter.add(Barrier())
        return thread, emitter.bind_symbol("task", emitter.load_vector(shared_task, ZERO, 1))

    def scan_across_warps(self, value: Value, thread: Poly, columns: int) -> tuple[Value, Value]:
        """Return the total of `value` over the warps before this one, and over all. A warp has `columns` values."""
        emitter, own_warp, column = self.emitter, thread // WARP_SIZE, thread % columns
        values = emitter.declare_array("warps", self.stage.dtype, WARPS * columns, "shared")
        with emitter.emit_if(emitter.emit_less_than(thread % WARP_SIZE, columns)):
            emitter.store_vector(values, own_warp * columns + column, value, 1)
        emitter.add(Barrier())
        earlier, total = (emitter.declare_variable(name, self.identity) for name in ("earlier", "total"))
        with emitter.emit_loop("warp", 0, WARPS, unroll=0) as warp:
            other = emitter.let("other", emitter.load_vector(values, warp * columns + column, 1))
            emitter.assign(total, self.combine(total, other))
            emitter.assign(earlier, where(emitter.emit_less_than(warp, own_warp), total, earlier))
        return earlier, total
