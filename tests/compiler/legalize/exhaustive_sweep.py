"""The worst error of float32 functions over every float, against the same device's float64.

python -m tests.compiler.legalize.exhaustive_sweep exp gelu --target cuda
"""

import argparse

import numpy as np

from kernelpost_compiler.ir.ops import GELU_TANH_CUBIC, GELU_TANH_SCALE, OPS
from tests.compiler.legalize.ulp_error import UNARY
from tests.support.kernels import open_device_harness

CHUNK = 2**24
# The same allowances as in `ulp_error.compute_ulp_errors`.
ADJUSTED_ERRORS = {
    "gelu": "error - 2 * minimum(w, 0) ** 2",
    "gelu_tanh": f"(error + {4 * GELU_TANH_SCALE} * minimum(w + {GELU_TANH_CUBIC} * w**3, 0)) / magnified",
    "silu": "error / magnified",
}
SPEC = """
first: int64
x: float32[n]
x[i] = bitcast(uint32((first + i) * {stride}), float32)
w = float64(x)
got = {name}(x)
true = {name}(w)
step = maximum(bitcast(bitcast(true, int64) & 0x7FF0000000000000, float64) * 2.0**-23, 2.0**-149)
error = abs(got - true) / step
magnified = where(abs(true / w) < 2.0**-126, abs(w), 1)
worst = max(where((got == float32(true)) | (isnan(got) & isnan(true)), 0, {excused}))
return worst
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[name for name in UNARY if OPS[name].ulps])
    parser.add_argument("--target", default="opencl", choices=["opencl", "cuda"])
    parser.add_argument(
        "--stride", type=int, default=1, help="test every STRIDE-th bit pattern; an odd stride covers the most cases"
    )
    options = parser.parse_args()
    harness, count = open_device_harness(options.target), 2**32 // options.stride
    for name in options.names:
        spec = SPEC.format(name=name, stride=options.stride, excused=ADJUSTED_ERRORS.get(name, "error"))
        runs = (harness.run(spec, {"first": first}, sizes={"n": min(CHUNK, count)}) for first in range(0, count, CHUNK))
        worst = np.max([outputs["worst"] for outputs in runs])
        print(f"{name:10} {worst:6.2f} of {OPS[name].ulps} ULP", flush=True)


if __name__ == "__main__":
    main()
