"""Binds the sizes that a compile-only job leaves unbound.

Lowering specializes code on the sizes' values, so every assumed value is reported, in a note and in the source.
"""

from dataclasses import replace

from kernelpost_compiler.ir.tensor import Program
from kernelpost_schemas.diagnostics import make_diagnostic

ASSUMED_SIZE = 1024
MAX_NAMES_IN_NOTE = 8


def assume_unbound_sizes(program: Program) -> Program:
    """Bind each unbound size to `ASSUMED_SIZE`, and add a `size-assumed` note that names them."""
    names = _find_unbound_sizes(program)
    if not names:
        return program
    listed = ", ".join(f"`{name}`" for name in names[:MAX_NAMES_IN_NOTE])
    if len(names) > MAX_NAMES_IN_NOTE:
        listed += f" and {len(names) - MAX_NAMES_IN_NOTE} more sizes"
    message = f"no value is given for {listed}, so the code is generated for {ASSUMED_SIZE} and may be wrong for others"
    hint = f'give the values in `sizes`, as in {{"{names[0]}": 4096}}'
    note = make_diagnostic("note", "size-assumed", message, hint=hint)
    sizes = {**program.sizes, **dict.fromkeys(names, ASSUMED_SIZE)}
    return replace(program, sizes=sizes, diagnostics=(*program.diagnostics, note))


def format_assumed_sizes(program: Program) -> str:
    """Return a C comment, in ASCII, that lists the unbound sizes of `program`; or "" if there are none."""
    names = [name.encode("ascii", "backslashreplace").decode() for name in _find_unbound_sizes(program)]
    heading = "// The job did not bind these sizes. This code is specialized for the assumed values:\n"
    return heading + "".join(f"//     {name} = {ASSUMED_SIZE}\n" for name in names) if names else ""


def _find_unbound_sizes(program: Program) -> list[str]:
    return [name for name, value in program.sizes.items() if value is None]
