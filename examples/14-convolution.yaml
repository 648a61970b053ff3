# Convolution
# A 3x3 convolution with zero padding: the filter skips the terms that lie outside the image.
spec: |
  X: T[batch, channels, h, w]
  K: T[filters, channels, 3, 3]
  Y: T[batch, filters, h, w]
  Y[b, f, y, x] = sum(
      X[b, c, y + u - 1, x + v - 1] * K[f, c, u, v]
      for c in range(channels) for u in range(3) for v in range(3)
      if 0 <= y + u - 1 < h and 0 <= x + v - 1 < w
  )
matrix:
  dtype: [float16, bfloat16, float32]
sizes: {batch: 2, channels: 8, filters: 16, h: 16, w: 16}
inputs:
  X: {random: normal, seed: 0}
  K: {random: normal, seed: 1}
