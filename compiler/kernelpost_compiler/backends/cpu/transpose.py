"""The transpose template for CPUs.

    for each square of the tile: load its vectors, transpose them in registers, store them to a stack array
    for row, vector in the tile: prefetch the next tile; compute and store

Invariant: the sides of a tile are multiples of the lane count.
"""

from collections.abc import Sequence

from kernelpost_compiler.backends.cpu.register_transpose import transpose_vectors
from kernelpost_compiler.backends.cpu.vectorization import choose_cpu_lanes, get_register_lanes
from kernelpost_compiler.emit.prefetch import prefetch_read
from kernelpost_compiler.integer_math import ceildiv, round_up
from kernelpost_compiler.ir.lanes import LANE
from kernelpost_compiler.ir.poly import Poly, unflatten_index
from kernelpost_compiler.templates.transpose import TransposeTemplate


class CpuTransposeTemplate(TransposeTemplate):
    def _choose_tile(self, extents: Sequence[int]) -> Sequence[int]:
        side = self.lowering.get_tuning_parameter(self.last_stage, "tile", 64, [32, 128])
        is_narrow = all(read.dtype.itemsize <= 2 for _, read in self.transposed_reads.reads)
        choose_lanes = choose_cpu_lanes if is_narrow else get_register_lanes
        lanes = self.lanes = min(choose_lanes(self.lowering.target, extent) for extent in extents)
        tile_counts = [ceildiv(extent, min(side, extent - extent % lanes)) for extent in extents]
        # Tiles of equal size overlap the least.
        return [round_up(ceildiv(extent, count), lanes) for extent, count in zip(extents, tile_counts, strict=True)]

    def emit(self) -> None:
        emitter, lanes, reads = self.emitter, self.lanes, self.transposed_reads.reads
        tiles = [
            emitter.declare_array(f"{read.tensor}.tile", read.dtype, self.height * self.width) for _, read in reads
        ]
        with (
            emitter.emit_loop("across", 0, self.width // lanes) as column,
            emitter.emit_loop("down", 0, self.height // lanes) as row,
        ):
            for (stage, read), tile in zip(reads, tiles, strict=True):
                square = [
                    self._emit_read(stage, read, row * lanes + LANE, column * lanes + index, lanes)
                    for index in range(lanes)
                ]
                for index, vector in enumerate(transpose_vectors(emitter, square)):
                    emitter.store_vector(
                        tile, (row * lanes + index) * self.width + column * lanes + LANE, vector, lanes
                    )
        with (
            emitter.emit_loop("down", 0, self.height) as row,
            emitter.emit_loop("across", 0, self.width // lanes) as column,
        ):
            for stage, read in reads:  # as many vectors of the next tile as are written of this one
                vector_index = row * (self.width // lanes) + column
                line, part = unflatten_index(vector_index, (Poly.of(self.width), Poly.of(self.height // lanes)))
                values = self.rows.bind_axes(stage, self._get_position(part * lanes, line + self.width))
                prefetch_read(emitter, read, values)
            self._emit_results(tiles, [self.width] * len(tiles), row, column * lanes + LANE, lanes)
        emitter.finish_kernel(self.sizes.count_elements(self.tiles))
