"""Expands a case's `matrix` into one request for each combination of its values.

Labels are part of the keys in users' baseline files, so their format must not change.
"""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kernelpost_schemas.diagnostics import make_error, suggest_name
from kernelpost_schemas.request import JobRequest

MAX_COMBINATIONS = 10_000
_MAPPING_FIELDS = ("sizes", "inputs", "expect", "tolerance")
_MAX_LABEL_LENGTH = 40
_MAX_AXIS_NAME_LENGTH = 100
_MAX_AXES = 32


class Variant(NamedTuple):
    """One combination of matrix values, and the request fields that result from it."""

    label: str
    """`[dtype=float16, target=cuda]`, or empty for a case without a matrix."""
    fields: dict[str, Any]


def expand_matrix(case: Mapping[str, Any]) -> list[Variant]:
    """Return the variants of `case`, of which there may be up to `MAX_COMBINATIONS`."""
    return list(iterate_variants(case, MAX_COMBINATIONS))


def iterate_variants(case: Mapping[str, Any], max_combinations: int) -> Iterator[Variant]:
    """Yield the variants of `case`, with the last axis varying fastest.

    An axis is a request field, or one key of a mapping field, such as `sizes.n`.
    """
    matrix = case.get("matrix") or {}
    if not isinstance(matrix, Mapping):
        raise make_error("bad-request", "`matrix` must map fields to lists of values")
    if len(matrix) > _MAX_AXES:
        raise make_error("limit-exceeded", f"the matrix has more than the {_MAX_AXES} axes that are allowed")
    for axis, values in matrix.items():
        _check_axis(str(axis), values)
    combination_count = math.prod(len(values) for values in matrix.values())
    if combination_count > max_combinations:
        raise make_error(
            "limit-exceeded", f"the matrix has more than the {max_combinations:,} combinations that are allowed"
        )

    axes = [list(zip(_make_labels(axis, values), values, strict=True)) for axis, values in matrix.items()]
    for combination in itertools.product(*axes):
        fields = {name: value for name, value in case.items() if name != "matrix"}
        for axis, (_, value) in zip(matrix, combination, strict=True):
            _apply_axis_value(fields, axis, value)
        label = ", ".join(label for label, _ in combination)
        yield Variant(f"[{label}]" if label else "", fields)


def _check_axis(axis: str, values: Any) -> None:
    """Raise unless `axis` names a request field and `values` is a non-empty list."""
    if len(axis) > _MAX_AXIS_NAME_LENGTH:
        raise make_error(
            "bad-request", f"the matrix has an axis whose name is over {_MAX_AXIS_NAME_LENGTH} characters long"
        )
    field, separator, _ = axis.partition(".")
    allowed_fields = _MAPPING_FIELDS if separator else tuple(JobRequest.model_fields)
    if field not in allowed_fields:
        hint = (
            suggest_name(field, allowed_fields)
            or f"an axis is a field of the request, or an entry such as `sizes.{field}`"
        )
        raise make_error("bad-request", f"the matrix has an unknown field `{axis}`", hint=hint)
    if not isinstance(values, list) or not values:
        raise make_error("bad-request", f"`matrix.{axis}` must be a list of one value or more")


def _make_labels(axis: str, values: list[Any]) -> list[str]:
    """Return `axis=value` for each value, or `axis#position` if any value is long, unprintable or repeated."""
    texts = [value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True) for value in values]
    is_readable = len(set(texts)) == len(texts) and all(
        len(text) <= _MAX_LABEL_LENGTH and text.isprintable() for text in texts
    )
    return [f"{axis}={text}" if is_readable else f"{axis}#{position}" for position, text in enumerate(texts, 1)]


def _apply_axis_value(fields: dict[str, Any], axis: str, value: Any) -> None:
    """Set the field that `axis` names. A mapping is merged into the field's current mapping."""
    field, separator, key = axis.partition(".")
    if separator:
        value = {key: value}
    if field in _MAPPING_FIELDS and isinstance(value, Mapping) and isinstance(fields.get(field), Mapping):
        value = {**fields[field], **value}
    fields[field] = value
