"""Assembles the OpenCL language for a target. It needs only OpenCL 1.2."""

from functools import partial
from typing import override

from kernelpost_compiler.backends.base import Language
from kernelpost_compiler.backends.opencl import trigonometry, workarounds
from kernelpost_compiler.backends.opencl.conversions import OpenCLConversions
from kernelpost_compiler.backends.opencl.dialect import OpenCLDialect
from kernelpost_compiler.ir.intrinsics import Intrinsics
from kernelpost_compiler.ir.kernel import InlineCode
from kernelpost_compiler.ir.values import Value, Var
from kernelpost_compiler.legalize.narrow_floats import FloatConversions
from kernelpost_compiler.options import HalfStrategy
from kernelpost_compiler.target import Target


class OpenCLIntrinsics(Intrinsics):
    @override
    def make_atomic_add(self, address: Value, addend: Value, previous: Var) -> InlineCode:
        if addend.dtype.bits == 32:
            code = "{2} = atomic_add({0}, {1});"
        else:  # in two halves, since 64-bit atomics are optional
            code = (
                "atomic_add((global uint *)({0}) + 1, (uint)({1} >> 32)\n"
                "    + (atomic_add((global uint *)({0}), (uint){1}) > ~(uint){1}));"
            )
        return InlineCode(code, (address, addend, previous))


def make_opencl_language(target: Target, f16: HalfStrategy, *, array_alignment: int) -> Language:
    """`array_alignment` is in bytes, and must cover the widest vector access of the templates."""
    is_pocl = target.is_pocl
    return Language(
        make_dialect=partial(OpenCLDialect, is_pocl=is_pocl, array_alignment=array_alignment),
        intrinsics=OpenCLIntrinsics(),
        conversions=FloatConversions() if f16 == "software" else OpenCLConversions(f16 == "native", is_pocl),
        expansions=(trigonometry.RULES, workarounds.POCL_RULES) if is_pocl else (workarounds.OTHER_RUNTIME_RULES,),
    )
