# Half math
# Computed in float32 and rounded once, so it runs on devices without half arithmetic.
spec: |
  A: float16[n]
  B = sqrt(A)
matrix:
  f16: [auto, promote, software]
inputs:
  A: [0, 0.25, 2, 100, 65504, .inf]
expect:
  B: [0, 0.5, 1.4140625, 10, 255.875, .inf]
