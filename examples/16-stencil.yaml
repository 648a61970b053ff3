# Heat stencil
# One step of diffusion on a grid. The branch keeps the border as it is, and reads nothing beyond it.
spec: |
  rate = 0.2
  U: T[h, w]
  V: T[h, w]
  V[y, x] = (
      U[y, x] + rate * (U[y - 1, x] + U[y + 1, x] + U[y, x - 1] + U[y, x + 1] - 4 * U[y, x])
      if 0 < y < h - 1 and 0 < x < w - 1
      else U[y, x]
  )
matrix:
  dtype: [float32, float16]
sizes: {h: 48, w: 64}
inputs:
  U: {random: uniform, low: 0, high: 100, seed: 0}
