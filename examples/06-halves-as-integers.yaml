# Halves as 16-bit integers
# The software strategy stores halves as integers, and still tells them from an int16 with the same bits.
spec: |
  H: float16[n]
  S: int16[n]
  from_half = float32(H)
  from_short = float32(S)
  bits = bitcast(H, int16)
f16: software
inputs:
  H: [1, 2, -2]
  S: [15360, 16384, -16384]
expect:
  from_half: [1, 2, -2]
  from_short: [15360, 16384, -16384]
  bits: [15360, 16384, -16384]
