"""Generates the cases' random inputs into files, which every process maps into memory."""

import math
from pathlib import Path

import numpy as np

from benchmarks.kernels.cases import Case
from benchmarks.kernels.peers.protocol import CaseDescription, TensorFile
from kernelpost_compiler import frontend
from kernelpost_schemas.dtypes import DTYPES_BY_NAME, DType

_INPUT_OFFSET = 4112
"""The distance in elements between the starts of two inputs that share a file.

It is not a multiple of any row length. Otherwise a query row would equal a key row and dominate its softmax.
"""


class InputCache:
    """Keeps one file per dtype and value range. An input is a slice of such a file."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._rng = np.random.default_rng(0)

    def describe_case(self, case: Case, device_name: str) -> CaseDescription:
        """Return everything that an adapter needs to run the case."""
        return CaseDescription(
            workload=case.name,
            program=case.workload.peer_program,
            dtype=case.dtype,
            sizes=case.sizes,
            inputs=self._generate_inputs(case),
            on_gpu=case.on_gpu,
            device_name=device_name,
        )

    def _generate_inputs(self, case: Case) -> dict[str, TensorFile]:
        """Return the case's inputs in declaration order, extending the files as necessary."""
        program = frontend.check(case.workload.spec, dtype=DTYPES_BY_NAME[case.dtype], sizes=case.sizes)
        index_limit = case.workload.index_limit
        if isinstance(index_limit, str):
            index_limit = case.sizes[index_limit]
        inputs = {}
        for index, tensor in enumerate(program.inputs):
            shape, offset = program.evaluate_shape(tensor), index * _INPUT_OFFSET
            path = self._extend_file(tensor.dtype, index_limit, offset + math.prod(shape))
            inputs[tensor.name] = TensorFile(path=str(path), dtype=tensor.dtype.value, shape=list(shape), offset=offset)
        return inputs

    def _extend_file(self, dtype: DType, index_limit: int | None, element_count: int) -> Path:
        """Return a file with at least `element_count` standard normal floats or uniform integers."""
        path = self._directory / (dtype.value if dtype.is_float else f"{dtype.value}-{index_limit}")
        with path.open("ab") as file:
            missing_count = max(0, element_count - file.tell() // np.dtype(dtype.numpy).itemsize)
            if dtype.is_float:
                values = self._rng.standard_normal(missing_count, np.float32)
            else:
                low, high = (0, index_limit - 1) if index_limit else dtype.limits
                values = self._rng.integers(low, high, missing_count, dtype.numpy, endpoint=True)
            values.astype(dtype.numpy, copy=False).tofile(file)
        return path
