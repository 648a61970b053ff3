# A type contradiction
# This one fails on purpose: the error names the line, and its hint is the cast that mends it.
spec: |
  A: float16[n]
  B: int32[n]
  B[i] = sqrt(A[i])
inputs:
  A: [1, 4, 9]
expect_error: type-mismatch
