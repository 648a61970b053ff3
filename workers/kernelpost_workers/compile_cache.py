"""Lowers specs and compiles source, with an LRU cache of bounded size for each of the two steps."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from cachetools import LRUCache

from kernelpost_compiler import frontend
from kernelpost_compiler.ir.tensor import Program
from kernelpost_compiler.options import Options
from kernelpost_compiler.pipeline import lower_program
from kernelpost_compiler.plan import Plan
from kernelpost_schemas.request import JobOptions
from kernelpost_workers.buffer_pool import BufferPool
from kernelpost_workers.devices.base import CompiledModule, Compiler
from kernelpost_workers.job_types import Shapes
from kernelpost_workers.loaded_plan import LoadedPlan

# An entry's size is estimated from the length of its text. The minimum also bounds the number of entries.
_CAPACITY_BYTES = 32 << 20
_MIN_ENTRY_BYTES = 32 << 10
_IR_BYTES_PER_SPEC_BYTE = 32


class LoweredProgram(NamedTuple):
    program: Program
    plan: Plan


class CompileCache:
    def __init__(self) -> None:
        # Each value is a pair of the estimated size in bytes and the cached object.
        self._plans: LRUCache[Any, tuple[int, LoweredProgram]] = LRUCache(_CAPACITY_BYTES, _get_entry_size)
        self._modules: LRUCache[Any, tuple[int, CompiledModule]] = LRUCache(_CAPACITY_BYTES, _get_entry_size)

    def lower_request(
        self, compiler: Compiler, request: JobOptions, shapes: Shapes, tuning: Mapping[str, int]
    ) -> tuple[LoweredProgram, float]:
        """Return `request`'s spec lowered for `compiler`'s target, and the milliseconds spent: 0 on a cache hit."""
        request_key = (request.spec, request.dtype, request.precision, request.f16, request.artifacts)
        mappings = (request.sizes, shapes, tuning)
        key = (compiler.target, request_key, *(frozenset(mapping.items()) for mapping in mappings))
        if key in self._plans:
            return self._plans[key][1], 0
        start_time = time.perf_counter()
        program = frontend.check(request.spec, dtype=request.dtype, sizes=request.sizes, shapes=shapes)
        options = Options(precision=request.precision, f16=request.f16, tuning=tuning, trace=request.artifacts)
        lowered = LoweredProgram(program, lower_program(program, compiler.target, options))
        text_length = len(lowered.plan.source) + sum(len(text) for _, text in lowered.plan.stages)
        self._plans[key] = (text_length + _IR_BYTES_PER_SPEC_BYTE * len(request.spec), lowered)
        return lowered, _get_elapsed_ms(start_time)

    def compile_source(self, compiler: Compiler, source: str) -> tuple[CompiledModule, float]:
        """Return the compiled `source`, and the milliseconds spent: 0 on a cache hit."""
        key = (compiler, source)
        if key in self._modules:
            return self._modules[key][1], 0
        start_time = time.perf_counter()
        module = compiler.compile_source(source)
        self._modules[key] = (len(source) + len(module.ptx or ""), module)
        return module, _get_elapsed_ms(start_time)

    @contextmanager
    def load_plan(self, pool: BufferPool, plan: Plan) -> Iterator[LoadedPlan]:
        """Yield `plan` compiled for `pool`'s device, with buffers that return to `pool` on exit."""
        with pool.acquire_buffers(plan.allocations) as buffers:
            module, _ = self.compile_source(pool.device, plan.source)
            yield LoadedPlan(pool.device, plan, module, buffers)


def _get_entry_size(entry: tuple[int, Any]) -> int:
    return min(max(entry[0], _MIN_ENTRY_BYTES), _CAPACITY_BYTES)


def _get_elapsed_ms(start_time: float) -> float:
    return 1e3 * (time.perf_counter() - start_time)
