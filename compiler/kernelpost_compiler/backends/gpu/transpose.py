"""The transpose template for GPUs.

    for item: load a vector along the transposed axis, and store it to a padded tile in shared memory
    barrier
    for item: compute and store a vector along the last axis

Invariant: where tiles overlap, only one block stores each element.
"""

import math
from collections.abc import Sequence

from kernelpost_compiler.integer_math import floor_power_of_two
from kernelpost_compiler.ir.kernel import Barrier
from kernelpost_compiler.ir.lanes import get_lane_index
from kernelpost_compiler.templates.transpose import TransposeTemplate

MAX_TILE_BYTES = 24 * 1024


class GpuTransposeTemplate(TransposeTemplate):
    def _choose_tile(self, extents: Sequence[int]) -> Sequence[int]:
        element_bytes = sum(read.dtype.itemsize for _, read in self.transposed_reads.reads)
        side = 64 if 64 * 66 * element_bytes <= MAX_TILE_BYTES else 32 if element_bytes <= 16 else 16
        side = self.lowering.get_tuning_parameter(self.last_stage, "tile", side, [min(side, 32)])
        return [min(side, floor_power_of_two(extent)) for extent in extents]

    def emit(self) -> None:
        emitter, reads, shape = self.emitter, self.transposed_reads.reads, self.rows.shape
        widest = min(8, self.lowering.target.vector_bytes // max(read.dtype.itemsize for _, read in reads))
        lanes_in, lanes_out = (math.gcd(widest, self.sizes(shape[axis])) for axis in (self.transposed_reads.axis, -1))
        threads = min(256, floor_power_of_two(self.lowering.target.max_threads), self.height * self.width // widest)
        # An odd number of 4-byte words to a row spreads a column over the banks.
        pitches = [self.width + max(1, 4 // read.dtype.itemsize) for _, read in reads]
        tiles = [
            emitter.declare_array(f"{read.tensor}.tile", read.dtype, self.height * pitch, "shared")
            for (_, read), pitch in zip(reads, pitches, strict=True)
        ]
        thread = emitter.emit_thread_index()
        with emitter.emit_loop("item", 0, self.height * self.width // (lanes_in * threads), unroll=0) as item:
            vector, per_line = item * threads + thread, self.height // lanes_in
            row, column = vector % per_line * lanes_in + get_lane_index(lanes_in), vector // per_line
            for (stage, read), tile, pitch in zip(reads, tiles, pitches, strict=True):
                emitter.store_vector(
                    tile, row * pitch + column, self._emit_read(stage, read, row, column, lanes_in), lanes_in
                )
        emitter.add(Barrier())
        with emitter.emit_loop("item", 0, self.height * self.width // (lanes_out * threads), unroll=4) as item:
            vector, per_line = item * threads + thread, self.width // lanes_out
            row, column = vector // per_line, vector % per_line * lanes_out
            position = self._get_position(row, column)
            is_overlap = [
                emitter.emit_less_than(position[axis], self.exclusive_start[axis])
                for axis in (self.transposed_reads.axis, -1)
            ]
            with emitter.emit_if(~(is_overlap[0] | is_overlap[1])):
                self._emit_results(tiles, pitches, row, column + get_lane_index(lanes_out), lanes_out)
        emitter.finish_kernel(self.sizes.count_elements(self.tiles), threads)
