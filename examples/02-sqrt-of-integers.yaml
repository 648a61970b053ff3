# Square roots of integers, scheduled
# Integers into a float function give float32; the split need not divide the size.
spec: |
  A: int32[n]
  B[i] = sqrt(A[i])
  io, ii = B.split(i, 4)
  B.bind(io, "blockIdx.x")
  B.bind(ii, "threadIdx.x")
inputs:
  A: [0, 1, 4, 9, 16, 25, 36, 49, 64, 81, 100]
expect:
  B: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
