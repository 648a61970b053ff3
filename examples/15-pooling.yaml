# Max and average pooling
# Both over windows of 2x2, with a named constant in the shapes.
spec: |
  stride = 2
  X: T[channels, h, w]
  largest: T[channels, h // stride, w // stride]
  largest[c, y, x] = max(X[c, y * stride + u, x * stride + v] for u in range(stride) for v in range(stride))
  average = mean(reshape(X, (channels, h // stride, stride, w // stride, stride)), axis=(2, 4))
matrix:
  dtype: [float16, bfloat16, float32]
sizes: {channels: 4, h: 32, w: 32}
inputs:
  X: {random: normal, seed: 0}
