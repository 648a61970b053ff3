# Layer norm
# A residual connection and its normalization, with the statistics in float32.
spec: |
  X: T[tokens, width]
  residual: T[tokens, width]
  gain: T[width]
  bias: T[width]
  Y = layer_norm(X + residual, gain, bias)
matrix:
  dtype: [float16, bfloat16, float32]
sizes: {tokens: 32, width: 768}
inputs:
  X: {random: normal, seed: 0}
  residual: {random: normal, seed: 1}
  gain: {random: normal, seed: 2}
  bias: {random: normal, seed: 3}
