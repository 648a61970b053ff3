# Softmax
# Four indexed statements that mean the same as `Y = softmax(X)`.
spec: |
  X: T[rows, cols]
  top[i] = max(X[i, k] for k in range(cols))
  E[i, j] = exp(X[i, j] - top[i])
  total[i] = sum(E[i, k] for k in range(cols))
  Y[i, j] = E[i, j] / total[i]
matrix:
  dtype: [float16, bfloat16, float32]
sizes: {rows: 64, cols: 256}
inputs:
  X: {random: normal, seed: 0}
