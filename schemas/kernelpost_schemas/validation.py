"""Converts pydantic's validation errors to diagnostics. Each names its field, and quotes a bounded amount of input."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from kernelpost_schemas.diagnostics import DiagnosedError, Diagnostic, make_diagnostic, suggest_name
from kernelpost_schemas.verification import Tolerance

MAX_DIAGNOSTICS = 20
_TENSOR_FIELDS = ("inputs", "expect")


def validate_model[M: BaseModel](model: type[M], fields: Any) -> M:
    """Return `fields` as an instance of `model`, or raise `DiagnosedError`."""
    try:
        return model.model_validate(fields)
    except ValidationError as validation_error:
        raise DiagnosedError(*diagnose_validation_error(validation_error)) from None


def diagnose_validation_error(validation_error: ValidationError) -> list[Diagnostic]:
    """Return one diagnostic for each invalid field in `validation_error`."""
    return diagnose_error_details(validation_error.errors(include_url=False))


def diagnose_error_details(errors: Iterable[Mapping[str, Any]]) -> list[Diagnostic]:
    """Return one diagnostic for each invalid field, even if several members of a union rejected it."""
    diagnostics_by_path: dict[str, Diagnostic] = {}
    for details in errors:
        location = tuple(details["loc"])
        code = "bad-request"
        if len(location) > 1 and location[0] in _TENSOR_FIELDS:
            # `location[2]` is the tensor form's tag and `location[4:]` names union members. Neither is a field.
            location, code = location[:2] + location[3:4], "bad-input"
        path = ".".join(str(part)[:100] for part in location)
        message, hint = _format_message(path, details)
        diagnostics_by_path.setdefault(path, make_diagnostic("error", code, message, hint=hint))
        if len(diagnostics_by_path) == MAX_DIAGNOSTICS:
            break
    return list(diagnostics_by_path.values())


def _format_message(path: str, details: Mapping[str, Any]) -> tuple[str, str | None]:
    """Return the message and the hint for one pydantic error at the dotted field `path`."""
    context = details.get("ctx", {})
    subject = f"`{path}`" if path else "the request"
    match details["type"]:
        case "missing":
            return f"{subject} is required", None
        case "unknown_field" | "unknown_dtype":
            return details["msg"] + (f" in {subject}" if path and path != "dtype" else ""), context["hint"]
        case "extra_forbidden" if path.startswith("tolerance."):
            parent, _, name = path.rpartition(".")
            return f"unknown field `{name}` in `{parent}`", suggest_name(name, Tolerance.model_fields)
        case "model_type" | "dict_type":
            return f"{subject} must be an object, not {_format_value(details['input'])}", None
        case "value_error":
            return f"{subject}: {context['error']}", None
        case "literal_error":
            hint = suggest_name(str(details["input"])[:100].lower(), re.findall("'(.*?)'", context["expected"]))
            return f"{subject} must be {context['expected']}, not {_format_value(details['input'])}", hint
    reason = details["msg"].replace("Input should", "it should")
    return f"{subject} cannot be {_format_value(details['input'])}: {reason[0].lower()}{reason[1:]}", None


def _format_value(value: Any) -> str:
    """Return `value` abbreviated, with None and bools in JSON's spelling."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return reprlib.repr(value)
