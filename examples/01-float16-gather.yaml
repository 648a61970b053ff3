# Float16 gather
# Reads halves through an index tensor, with sizes taken from the data and every index checked.
spec: |
  A: float16[n]
  B: int32[m]
  C[i] = A[B[i]]
matrix:
  f16: [auto, promote, software]
inputs:
  A: [0.5, 1.5, 2.5, 3.5, 4.5]
  B: [4, 0, 2, 2, 1]
expect:
  C: [4.5, 0.5, 2.5, 2.5, 1.5]
