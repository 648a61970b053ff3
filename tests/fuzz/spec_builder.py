"""Holds the state of a random spec during generation: its sizes, tensors, statements and input data."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kernelpost_schemas.dtypes import DType
from kernelpost_schemas.tensors.convert import Array
from tests.fuzz.random_tensors import DISTRIBUTIONS, make_random_tensor

FLOATS = [dtype for dtype in DType if dtype.is_float]
INTEGERS = [dtype for dtype in DType if dtype.is_integer]
SMALL_SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 16, 17, 31, 32, 33, 48, 64)
MEDIUM_SIZES = (64, 67, 96, 127, 128, 129, 160, 192, 256, 257, 272)
LARGE_SIZES = (512, 1000, 1024, 1031, 2048, 4096, 4099, 16384, 20011, 65536, 70001, 300007)
SPECIAL_NAMES = ("kernel", "half", "local", "exp", "float4", "threadIdx", "größe", "main", "_", "asm", "NULL", "x0")
"""Valid tensor names that are reserved or invalid in C, OpenCL C or CUDA, or that resemble generated names."""


class Dim(NamedTuple):
    text: str
    value: int


class Tensor(NamedTuple):
    name: str
    dtype: DType
    dims: tuple[Dim, ...]


def make_constant_dim(value: int) -> Dim:
    return Dim(str(value), value)


def count_elements(dims: Iterable[Dim]) -> int:
    """Return the product of the extents, counting 0 as 1."""
    return math.prod(max(dim.value, 1) for dim in dims)


class SpecBuilder:
    def __init__(self, seed: int, scale: float) -> None:
        """`scale` multiplies `work_limit`, the maximum iteration count of one statement."""
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.declarations: list[str] = []
        self.statements: list[str] = []
        self.tensors: list[Tensor] = []
        self.defined_tensors: list[Tensor] = []
        self.inputs: dict[str, Array] = {}
        pools = self.choose_option({(SMALL_SIZES,) * 4: 6, (MEDIUM_SIZES,) * 3 + (SMALL_SIZES,): 2, (LARGE_SIZES,): 2})
        pools += (SMALL_SIZES,) * (4 - len(pools))
        self.sizes = [Dim(name, self._choose_size(pool)) for name, pool in zip("nmpq", pools, strict=True)]
        self.work_limit = int(scale * 2**20)
        self.float_dtype = self.choose_option(
            {DType.FLOAT16: 8, DType.FLOAT32: 6, DType.BFLOAT16: 3} | dict.fromkeys(FLOATS[:2], 1)
        )
        self.float_dtype = DType.FLOAT64 if self.draw_bool(0.08) else self.float_dtype
        self.distribution = self.choose_option(dict(zip(DISTRIBUTIONS, (6, 6, 2, 1, 3, 1), strict=True)))
        self.allows_faults = self.draw_bool(0.12)
        self._name_counter = itertools.count()
        self._special_names = self.random.sample(SPECIAL_NAMES, 3) if self.draw_bool(0.1) else []

    def _choose_size(self, pool: Sequence[int]) -> int:
        return 0 if self.draw_bool(0.02) else self.choose_option(pool)

    def draw_bool(self, probability: float) -> bool:
        return self.random.random() < probability

    def choose_option[T](self, options: Sequence[T] | dict[T, float]) -> T:
        """Return a random element of a sequence, or a random key of a dict whose values are weights."""
        if isinstance(options, dict):
            return self.random.choices(list(options), list(options.values()))[0]
        return self.random.choice(options)

    def should_allow_fault(self) -> bool:
        """Decide whether the next construct may raise a run-time error."""
        return self.allows_faults and self.draw_bool(0.3)

    def generate_name(self, prefix: str) -> str:
        return (
            self._special_names.pop()
            if self._special_names and self.draw_bool(0.5)
            else f"{prefix}{next(self._name_counter)}"
        )

    def choose_float_dtype(self) -> DType:
        return self.float_dtype if self.draw_bool(0.8) else self.choose_option(FLOATS)

    def choose_dtype(self) -> DType:
        return self.choose_option({self.choose_float_dtype(): 13, self.choose_option(INTEGERS): 6, DType.BOOL: 1})

    def choose_dim(self, other_dims: Collection[Dim] = (), *, work_factor: int = 1) -> Dim:
        """Return a dim whose product with `other_dims` and `work_factor` is at most `work_limit`, if possible."""
        candidates = [dim for dim in self.sizes if count_elements([*other_dims, dim]) * work_factor <= self.work_limit]
        if not candidates or self.draw_bool(0.08):
            return make_constant_dim(
                self.choose_option((1, 2, 3, 4))
                if count_elements(other_dims) * work_factor * 4 <= self.work_limit
                else 1
            )
        return candidates[0] if self.draw_bool(0.3) else self.choose_option(candidates)

    def choose_dims(self, rank: int | None = None, *, work_factor: int = 1) -> tuple[Dim, ...]:
        dims = []
        for _ in range(self.choose_option({0: 1, 1: 6, 2: 8, 3: 3, 4: 1}) if rank is None else rank):
            dims.append(self.choose_dim(dims, work_factor=work_factor))
        self.random.shuffle(dims)
        return tuple(dims)

    def add_input(self, dtype: DType, dims: Sequence[Dim], data: ArrayLike | None = None) -> Tensor:
        """Declare an input, with random values unless `data` is given."""
        tensor = Tensor(self.generate_name("A"), dtype, tuple(dims))
        self.declarations.append(f"{tensor.name}: {self.format_type(dtype, dims)}")
        distribution = self.distribution if self.draw_bool(0.9) else self.choose_option(DISTRIBUTIONS[:4])
        shape = tuple(dim.value for dim in dims)
        values = (
            make_random_tensor(self.rng, dtype, shape, distribution)
            if data is None
            else np.asarray(data).astype(dtype.numpy)
        )
        self.inputs[tensor.name] = values.reshape(shape)
        self.tensors.append(tensor)
        return tensor

    def add_index_input(self, dims: Sequence[Dim], extent: Dim) -> Tensor:
        """Declare an input of indices into `extent`. They may be negative, and one may be out of bounds."""
        dtype = self.choose_option({DType.INT32: 4, DType.INT64: 3, self.choose_option(INTEGERS): 3})
        low, high = max(-extent.value, dtype.limits[0]), min(extent.value, dtype.limits[1] + 1)
        data = self.rng.integers(low if self.draw_bool(0.5) else 0, max(high, 1), [dim.value for dim in dims])
        data = np.array(data, dtype.numpy)
        if data.size and self.should_allow_fault():
            invalid_index = self.choose_option((extent.value, -extent.value - 1, *dtype.limits))
            data.flat[self.random.randrange(data.size)] = min(max(invalid_index, dtype.limits[0]), dtype.limits[1])
        return self.add_input(dtype, dims, data)

    def choose_existing_tensor(self, predicate: Callable[[Tensor], bool]) -> Tensor | None:
        """Return a tensor that satisfies `predicate`, or None. Recent definitions are preferred, to form chains."""
        candidates = [tensor for tensor in self.defined_tensors if predicate(tensor)]
        if candidates and self.draw_bool(0.75):
            return self.choose_option(candidates[-2:])
        candidates = [tensor for tensor in self.tensors if predicate(tensor)]
        return self.choose_option(candidates) if candidates and self.draw_bool(0.4) else None

    def add_definition(self, name: str, dtype: DType, dims: Sequence[Dim], *lines: str) -> None:
        self.statements += lines
        self.tensors.append(Tensor(name, dtype, tuple(dims)))
        self.defined_tensors.append(self.tensors[-1])

    def format_type(self, dtype: DType, dims: Sequence[Dim]) -> str:
        spelling = (
            "T"
            if dtype is self.float_dtype and self.draw_bool(0.3)
            else self.choose_option((dtype.value, *dtype.aliases[:1]))
        )
        return f"{spelling}[{', '.join(dim.text for dim in dims)}]" if dims else spelling
