# Sparse matrix times vector
# Compressed sparse rows: each row's loop takes its bounds from the data.
spec: |
  row_start: int32[rows + 1]
  column: int32[entries]
  value: float32[entries]
  x: float32[n]
  y: float32[rows]
  y[i] = sum(value[k] * x[column[k]] for k in range(row_start[i], row_start[i + 1]))
inputs:
  row_start: [0, 3, 3, 4, 6]
  column: [0, 1, 3, 2, 0, 3]
  value: [2, -1, 0.5, 4, 1, 1]
  x: [10, 20, 30, 40]
expect:
  y: [20, 0, 120, 50]
