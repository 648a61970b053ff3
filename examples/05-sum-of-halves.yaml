# Sum of halves into a float
# A float16 accumulator would stall at 2048; this one is float32, and the sum is exact.
spec: |
  A: float16[n]
  total: float32 = sum(A)
matrix:
  f16: [auto, promote, software]
sizes: {n: 100003}
inputs:
  A: {fill: 1}
expect:
  total: 100003
