"""The element types of tensors. Each type's kind, NumPy dtype and aliases are defined once, in `DType`."""

from enum import StrEnum
from typing import Any, Literal, Self

import ml_dtypes
import numpy as np

type Kind = Literal["bool", "int", "uint", "float"]


class DType(StrEnum):
    """An element type. Its value is its canonical name."""

    kind: Kind
    numpy: np.dtype[Any]
    itemsize: int
    aliases: tuple[str, ...]

    def __new__(cls, name: str, kind: Kind, scalar_type: type, aliases: str) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.kind = kind
        member.numpy = np.dtype(scalar_type)
        member.itemsize = member.numpy.itemsize
        member.aliases = tuple(aliases.split())
        return member

    BOOL = "bool", "bool", np.bool_, "boolean"
    INT8 = "int8", "int", np.int8, "i8"
    INT16 = "int16", "int", np.int16, "i16 short"
    INT32 = "int32", "int", np.int32, "i32 int"
    INT64 = "int64", "int", np.int64, "i64 long"
    UINT8 = "uint8", "uint", np.uint8, "u8 uchar"
    UINT16 = "uint16", "uint", np.uint16, "u16 ushort"
    UINT32 = "uint32", "uint", np.uint32, "u32 uint"
    UINT64 = "uint64", "uint", np.uint64, "u64 ulong"
    FLOAT8_E4M3FN = "float8_e4m3fn", "float", ml_dtypes.float8_e4m3fn, "e4m3 e4m3fn fp8_e4m3 float8_e4m3"
    FLOAT8_E5M2 = "float8_e5m2", "float", ml_dtypes.float8_e5m2, "e5m2 fp8_e5m2"
    FLOAT16 = "float16", "float", np.float16, "f16 fp16 half"
    BFLOAT16 = "bfloat16", "float", ml_dtypes.bfloat16, "bf16"
    FLOAT32 = "float32", "float", np.float32, "f32 fp32 float single"
    FLOAT64 = "float64", "float", np.float64, "f64 fp64 double"

    __hash__ = str.__hash__

    @classmethod
    def _missing_(cls, value: object) -> DType | None:
        """Look up an alias, in any letter case."""
        return DTYPES_BY_NAME.get(str(value).lower())

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """Whether this is a float that is computed in float32."""
        return self.kind == "float" and self.itemsize < 4

    @property
    def widened(self) -> DType:
        """The type in which values of this one are computed."""
        return DType.FLOAT32 if self.is_narrow else self

    @property
    def signed(self) -> DType:
        """The signed integer of the same width."""
        return DTYPES_BY_NAME[f"int{self.bits}"]

    @property
    def unsigned(self) -> DType:
        """The unsigned integer of the same width."""
        return DTYPES_BY_NAME[f"uint{self.bits}"]

    @property
    def limits(self) -> tuple[int, int]:
        """The minimum and maximum value of an integer or bool type."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1


DTYPES_BY_NAME: dict[str, DType] = {name: dtype for dtype in DType for name in (dtype.value, *dtype.aliases)}
"""Each dtype by its name and aliases, in lower case. `DType(text)` accepts any letter case."""
