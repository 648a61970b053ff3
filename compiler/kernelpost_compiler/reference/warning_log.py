"""Counts overflows, underflows and the like during an evaluation, for `verify`'s warnings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from kernelpost_compiler.reference.intervals import find_wrapped
from kernelpost_compiler.reference.value import Array
from kernelpost_schemas.diagnostics import Diagnostic, Span, make_diagnostic
from kernelpost_schemas.dtypes import DType

type _WarningKey = tuple[Span | None, str, str, DType]

_HAVE_POLES = ("log", "log2", "log10", "log1p", "rsqrt", "atanh")
_CAN_UNDERFLOW = (
    *("mul", "div", "pow", "exp", "exp2", "erfc", "atan2"),
    *("sigmoid", "silu", "gelu", "gelu_tanh", "softplus"),
)
_MESSAGES = {
    "overflow": "{subject} overflowed {dtype} for {values}",
    "underflow": "{subject} underflowed to zero in {dtype} for {values}",
    "nan": "{subject} gave NaN for {values}",
    "integer-wrap": "{subject} wrapped around in {dtype} for {values}",
    "negative-index": "{subject} was negative, and counted from the end, for {values}",
}


class WarningLog:
    def __init__(self) -> None:
        self._entries: list[tuple[_WarningKey, int, bool]] = []

    def add(
        self, code: str, subject: str, dtype: DType, span: Span | None, count: int, is_repeat: bool = False
    ) -> None:
        """Counts `count` values. With `is_repeat`, they count only if this warning has none yet."""
        if count:
            self._entries.append(((span, code, subject, dtype), count, is_repeat))

    def extend(self, later: WarningLog) -> None:
        self._entries += later._entries

    def make_diagnostics(self) -> list[Diagnostic]:
        """The warnings, in the order of their positions in the spec."""
        counts = Counter[_WarningKey]()
        for key, count, is_repeat in self._entries:
            counts[key] += 0 if is_repeat and key in counts else count
        warnings = []
        for (span, code, subject, dtype), count in sorted(counts.items(), key=lambda item: item[0][0] or ()):
            values = "1 value" if count == 1 else f"{count:,} values"
            message = _MESSAGES[code].format(subject=subject, dtype=dtype, values=values)
            warnings.append(make_diagnostic("warning", code, message, span))
        return warnings


def get_operation_masks(op_name: str, args: Sequence[Array], result: Array) -> Mapping[str, Array]:
    """For each warning code, the elements of an operation's `result` that it applies to."""
    if result.dtype.kind in "iu":
        wrapped = find_wrapped(op_name, args, result)
        return {} if wrapped is None else {"integer-wrap": wrapped}
    if result.dtype.kind != "f":
        return {}
    masks = {}
    if not np.isfinite(result).all():
        masks["nan"] = np.isnan(result) & ~reduce(np.logical_or, map(np.isnan, args))
        if op_name not in _HAVE_POLES:
            masks["overflow"] = np.isinf(result) & _find_finite(args, nonzero=op_name in ("div", "floordiv", "pow"))
    if op_name in _CAN_UNDERFLOW and not result.all():
        masks["underflow"] = (result == 0) & _find_finite(args, nonzero=True)
    return masks


def _find_finite(args: Sequence[Array], *, nonzero: bool) -> Array:
    """A mask of the positions at which all `args` are finite, and if `nonzero`, not zero."""
    masks = [np.isfinite(arg) & (arg != 0) if nonzero else np.isfinite(arg) for arg in args]
    mask: Array = reduce(np.logical_and, masks)
    return mask


def get_conversion_masks(source: Array, result: Array) -> Mapping[str, Array]:
    """For each warning code, the elements of a cast's `result` that it applies to."""
    if result.dtype.kind in "iu" and source.dtype.kind in "iu":
        return {} if np.can_cast(source.dtype, result.dtype) else {"integer-wrap": source != result}
    if result.dtype.kind != "f" or source is result:
        return {}
    masks = {}
    if not np.isfinite(result).all():
        masks["overflow"] = np.isfinite(source) & ~np.isfinite(result)
        masks["nan"] = np.isinf(source) & np.isnan(result)
    if not result.all():
        masks["underflow"] = (result == 0) & (source != 0)
    return masks
