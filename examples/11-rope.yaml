# Rotary position embedding
# Turns each pair of features by an angle that grows with the position; the angles stay in float32.
spec: |
  X: T[tokens, 2 * pairs]
  angle: float32[tokens, pairs]
  angle[t, p] = t * 10000.0 ** (-float32(p) / pairs)
  first = X[:, :pairs]
  second = X[:, pairs:]
  Y: T[tokens, 2 * pairs] = concat(
      [first * cos(angle) - second * sin(angle), first * sin(angle) + second * cos(angle)], axis=1
  )
matrix:
  dtype: [float16, bfloat16, float32]
sizes: {tokens: 64, pairs: 32}
inputs:
  X: {random: normal, seed: 0}
