"""A vectorizable `atan`. Arguments above 1 are inverted, so the polynomial covers only [0, 1]."""

import math

from kernelpost_compiler.ir.values import Value, call, fma, where
from kernelpost_compiler.legalize.approximation import evaluate_polynomial
from kernelpost_compiler.legalize.expansion_rules import ExpansionRegistry, is_float32

RULES = ExpansionRegistry()

# In s = r**2: (atan(r) / r - 1) / s for |r| <= 1, to 0.3 ULP
_ATAN = (-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598)


@RULES.register("atan", when=is_float32)
def _atan(x: Value) -> Value:
    a = abs(x)
    steep = a > 1
    r = where(steep, 1 / a, a)
    s = r * r
    angle = fma(r * s, evaluate_polynomial(s, _ATAN), r)
    return call("copysign", where(steep, math.pi / 2 - angle, angle), x)
