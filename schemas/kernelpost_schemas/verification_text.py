"""Formats a job's verification for terminals and CI reports.

Every report takes its wording from here, so that a verdict never hides the elements that were not checked.
"""

from kernelpost_schemas.verification import OutputVerification, Verification


def count_unchecked(verification: Verification | None) -> int:
    """Return the number of elements, over all outputs, that had no error bound and so were not checked."""
    return sum(output.unbounded for output in verification.outputs.values()) if verification else 0


def format_unchecked_count(count: int) -> str:
    """Return text such as `1,200 unchecked elements`."""
    return f"{count:,} unchecked element{'' if count == 1 else 's'}"


def format_tolerance(output: OutputVerification) -> str:
    """Return `max_tolerance` to three digits, or `-` if the job has none."""
    return "-" if output.max_tolerance is None else f"{output.max_tolerance:.3g}"


def describe_incomplete_outputs(verification: Verification | None) -> list[str]:
    """Return one line of counts and errors for each output that has mismatched or unchecked elements."""
    lines = []
    for name, output in verification.outputs.items() if verification else ():
        if output.mismatches or output.unbounded:
            counts = f"{output.mismatches:,} mismatched and {output.unbounded:,} unchecked of {output.elements:,}"
            tolerance = "" if output.max_tolerance is None else f", max tolerance {format_tolerance(output)}"
            lines.append(f"`{name}`: {counts}; max error {output.max_abs_error:.3g}{tolerance}")
    return lines
