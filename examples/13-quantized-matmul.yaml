# Quantized matmul
# An exact int8 product, scaled per row and per column into float16.
spec: |
  A: int8[m, k]
  W: int8[n, k]
  row_scale: float32[m]
  column_scale: float32[n]
  Y: float16[m, n] = (A @ W.T) * row_scale[:, None] * column_scale
sizes: {m: 32, k: 256, n: 48}
inputs:
  A: {random: uniform, low: -128, high: 128, seed: 0}
  W: {random: uniform, low: -128, high: 128, seed: 1}
  row_scale: {random: uniform, low: 0.001, high: 0.01, seed: 2}
  column_scale: {random: uniform, low: 0.001, high: 0.01, seed: 3}
