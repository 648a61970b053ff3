"""The scan template for GPUs: one warp per chunk of a contiguous line, and otherwise one thread per chunk.

    for tile in the chunk:
        prefixes = the scan of this thread's terms; before, total = a butterfly over the warp
        store(carry + (running + (before + prefixes))); running += total

Invariant: every thread of a warp runs every tile, so that all reach each shuffle. See also `templates.scan`.
"""

from kernelpost_compiler.backends.gpu.all_reduce import WARP_SIZE
from kernelpost_compiler.backends.gpu.warp_scan import scan_across_threads
from kernelpost_compiler.emit.stages import emit_epilogue
from kernelpost_compiler.integer_math import ceildiv, floor_power_of_two
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.ir.poly import ONE, ZERO, multiply_polys
from kernelpost_compiler.templates.scan import ChunkPolicy, ScanCarry, ScanTemplate

GPU_THREADS = 128


class GpuScanTemplate(ScanTemplate):
    min_vectorized_extent = WARP_SIZE

    def emit(self) -> None:
        if self.is_axis_vectorized:
            self._emit_line_per_warp()
        else:
            threads = min(GPU_THREADS, self.lowering.target.max_threads)
            self._emit_line_per_lane(lanes=1, max_columns=1, threads=threads, unroll=8)

    def _get_chunk_policy(self) -> ChunkPolicy:
        units = self.lowering.target.compute_units
        return ChunkPolicy(16 * units, 2048, 256) if self.is_axis_vectorized else ChunkPolicy(1024 * units, 32, 1)

    def _emit_line_per_warp(self) -> None:
        """Each thread scans a few adjacent terms, and a butterfly over its warp adds the terms before them."""
        emitter, sizes = self.emitter, self.sizes
        threads = min(GPU_THREADS, floor_power_of_two(self.lowering.target.max_threads))
        threads_per_line, lanes = min(WARP_SIZE, threads), min(8, sizes(self.extent) & -sizes(self.extent))
        thread, tasks = emitter.emit_thread_index(), multiply_polys(self.outer_shape) * self.chunks
        task = emitter.bind_symbol(
            "task",
            emitter.emit_index(((emitter.emit_block_index() * threads + thread) // threads_per_line).min(tasks - 1)),
        )
        line, chunk, rank = task // self.chunks, task % self.chunks, thread % threads_per_line
        carry = ScanCarry(self, 1, 1, ONE, ceildiv(sizes(self.length), threads_per_line * lanes))
        carry.start(ZERO, self._load_carry(line, chunk))
        with carry.emit_loop("tile", 0, self.length.ceildiv(threads_per_line * lanes), unroll=4) as tile:
            start = chunk * self.length + (tile * threads_per_line + rank) * lanes
            position = self._get_position(line, start.min(self.extent - lanes) + get_lane_index(lanes))
            is_active = emitter.let("live", emitter.emit_less_than(start, self.extent))
            terms = self._emit_term(position, lanes)
            prefixes, total = scan_across_threads(self, terms, is_active, thread, threads_per_line, threads)
            result = carry.advance(ZERO, prefixes, total)
            with emitter.emit_if(is_active):
                emit_epilogue(emitter, self.rows, position, lanes, result)
        emitter.finish_kernel(ceildiv(sizes(tasks) * threads_per_line, threads), threads)
