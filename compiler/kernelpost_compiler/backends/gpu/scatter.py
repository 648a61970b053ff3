"""The `scatter_add` template for GPUs. Few rows are summed in shared memory, and floats in many rows after a sort.

Integers in many rows take one thread per element of the terms:

    atomic_add(partials[term // chunk, key[term], column], value[term, column])

Invariant: every run gives the same bits, since floats are never added atomically.
"""

from typing import override

from kernelpost_compiler.backends.gpu.memory_access import emit_atomic_add
from kernelpost_compiler.backends.gpu.shared_scatter import SharedScatter, plan_shared_table
from kernelpost_compiler.backends.gpu.sorted_scatter import SortedScatter
from kernelpost_compiler.emit.kernel_builder import MAX_INT32_INDEX
from kernelpost_compiler.integer_math import ceildiv
from kernelpost_compiler.templates.scatter import ScatterTemplate
from kernelpost_schemas.dtypes import DType

GPU_THREADS = 256


class GpuScatterTemplate(ScatterTemplate):
    @override
    def _try_without_copies(self, chunk_length: int) -> bool:
        if table := plan_shared_table(self):
            SharedScatter(self.group, self.lowering, table).emit()
        elif self.stage.dtype.is_float:
            SortedScatter(self.group, self.lowering).emit()
        else:
            return False
        return True

    def _emit_additions(self) -> None:
        emitter, element_count = self.emitter, self.scatter.extent * self.width
        threads = min(GPU_THREADS, self.lowering.target.max_threads)
        if self.sizes(element_count) >= MAX_INT32_INDEX:
            emitter.index_type = DType.INT64
        element = emitter.emit_block_index() * threads + emitter.emit_thread_index()
        term, column = element // self.width, element % self.width
        buffer, base = emitter.get_buffer(self.partials, written=True)
        with emitter.emit_if(emitter.emit_less_than(element, element_count)):
            row = term // self.length * self.stage.shape[0] + self._emit_row_index(term)
            emit_atomic_add(emitter, buffer, row * self.width + column + base, self._emit_term(term, column, 1))
        emitter.finish_kernel(ceildiv(self.sizes(element_count), threads), threads)
