"""The scan template for CPUs. Lanes run along a long contiguous line, and otherwise across lines.

    for vector in the chunk:
        prefixes = the log-step scan of the vector's terms
        store(carry + (running + prefixes)); running += prefixes[-1]

Invariant: see `templates.scan`.
"""

from kernelpost_compiler.backends.cpu.vectorization import TERMS_PER_WORK_GROUP, choose_cpu_lanes, get_register_lanes
from kernelpost_compiler.emit.stages import emit_epilogue
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import ONE, ZERO, Poly, multiply_polys
from kernelpost_compiler.ir.sizes import CONSTANT_EXTENT_LIMIT
from kernelpost_compiler.ir.values import constant, join
from kernelpost_compiler.templates.domain import get_vector_start
from kernelpost_compiler.templates.scan import ChunkPolicy, ScanCarry, ScanTemplate

CPU_SPAN = 1024


class CpuScanTemplate(ScanTemplate):
    min_vectorized_extent = CONSTANT_EXTENT_LIMIT

    def emit(self) -> None:
        if self.is_axis_vectorized:
            self._emit_vectorized_lines()
        elif self.inner_shape:
            lanes = choose_cpu_lanes(self.lowering.target, self.sizes.count_elements(self.inner_shape))
            self._emit_line_per_lane(lanes=lanes, max_columns=CPU_SPAN, threads=1, unroll=None)
        else:
            self._emit_short_lines()

    def _get_chunk_policy(self) -> ChunkPolicy:
        cores = self.lowering.target.compute_units
        # Chunking reads the terms twice, which pays only with more than four cores.
        return ChunkPolicy(cores if cores > 4 else 1, TERMS_PER_WORK_GROUP, 16)

    def _emit_short_lines(self) -> None:
        """Emit short lines fully unrolled, one per lane."""
        emitter, sizes, lines = self.emitter, self.sizes, multiply_polys(self.outer_shape)
        lanes = get_register_lanes(self.lowering.target, sizes(lines))
        vectors, band = (
            lines.ceildiv(lanes),
            sizes.define_size("band", TERMS_PER_WORK_GROUP // (lanes * sizes(self.extent))),
        )
        first = emitter.emit_block_index() * band
        with emitter.emit_loop("vector", first, (first + band).min(vectors)) as vector, emitter.interleave_stores():
            line, total = get_vector_start(emitter, vector, lines, lanes) + get_lane_index(lanes), self.identity
            for index in range(sizes(self.extent)):
                position = self._get_position(line, Poly.of(index))
                total = emitter.let("total", self.combine(total, self._emit_term(position, lanes)))
                emit_epilogue(emitter, self.rows, position, lanes, total)
        emitter.finish_kernel(ceildiv(sizes(vectors), sizes(band)))

    def _emit_vectorized_lines(self) -> None:
        """Emit a log-step scan within each vector of a contiguous line."""
        emitter, sizes, lanes = self.emitter, self.sizes, get_register_lanes(self.lowering.target, 16)
        tasks, band = (
            multiply_polys(self.outer_shape) * self.chunks,
            sizes.define_size("band", max(1, TERMS_PER_WORK_GROUP // sizes(self.length))),
        )
        block = emitter.emit_block_index()
        with emitter.emit_loop("task", block * band, (block * band + band).min(tasks)) as task:
            line, first = task // self.chunks, task % self.chunks * self.length
            stop = (first + self.length).min(self.extent)
            carry = ScanCarry(self, lanes, lanes, ONE, sizes(self.length) // lanes)
            carry.start(ZERO, self._load_carry(line, task % self.chunks, ZERO, lanes))
            with carry.emit_loop("vector", first // lanes, stop // lanes) as vector:
                position = self._get_position(line, vector * lanes + get_lane_index(lanes))
                # -0.0 is an identity too. A shuffle with +0.0 compiles to an instruction that is slow on AMD CPUs.
                filler = constant(-0.0, self.stage.dtype) if self.is_float_sum else self.identity
                prefixes = self._emit_term(position, lanes)
                for step in (1 << power for power in range(lanes.bit_length() - 1)):
                    shifted = join([filler] * step + [prefixes.extract_lanes(index) for index in range(lanes - step)])
                    prefixes = emitter.let("sums", self.combine(prefixes, shifted))
                emit_epilogue(
                    emitter,
                    self.rows,
                    position,
                    lanes,
                    carry.advance(ZERO, prefixes, prefixes.extract_lanes(lanes - 1)),
                )
            if sizes(self.extent) % lanes:
                with emitter.emit_loop("term", stop // lanes * lanes, stop) as index:
                    total = carry.advance(ZERO, self._emit_term(self._get_position(line, index), 1))
                    emit_epilogue(emitter, self.rows, self._get_position(line, index), 1, total.extract_lanes(0))
        emitter.finish_kernel(ceildiv(sizes(tasks), sizes(band)))
