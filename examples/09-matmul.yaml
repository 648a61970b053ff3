# Matmul with an epilogue
# A dense layer: the products accumulate in float32, and the result is rounded once, after the activation.
spec: |
  A: T[m, k]
  B: T[k, n]
  bias: T[n]
  Y = relu(A @ B + bias)
matrix:
  dtype: [float16, bfloat16, float32]
sizes: {m: 64, k: 128, n: 96}
inputs:
  A: {random: normal, seed: 0}
  B: {random: normal, seed: 1}
  bias: {random: normal, seed: 2}
