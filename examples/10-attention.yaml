# Causal attention
# Scaled dot-product attention over several heads, in which a token sees none after it.
spec: |
  Q: T[heads, tokens, d]
  K: T[heads, tokens, d]
  V: T[heads, tokens, d]
  S = Q @ transpose(K, (0, 2, 1)) * rsqrt(d)
  masked[h, i, j] = where(j <= i, S[h, i, j], -inf)
  Y = softmax(masked, axis=-1) @ V
matrix:
  dtype: [float16, bfloat16, float32]
sizes: {heads: 4, tokens: 48, d: 32}
inputs:
  Q: {random: normal, seed: 0}
  K: {random: normal, seed: 1}
  V: {random: normal, seed: 2}
