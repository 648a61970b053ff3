# Adam step
# Updates low-precision weights and their float32 moments, with three outputs.
spec: |
  rate = 0.001
  beta1 = 0.9
  beta2 = 0.999
  step: float32
  W: T[n]
  G: T[n]
  M: float32[n]
  V: float32[n]
  g = float32(G)
  new_M = beta1 * M + (1 - beta1) * g
  new_V = beta2 * V + (1 - beta2) * g * g
  update = new_M / (1 - beta1 ** step) / (sqrt(new_V / (1 - beta2 ** step)) + 1e-8)
  new_W: T[n] = W - rate * update
  return new_W, new_M, new_V
matrix:
  dtype: [float16, bfloat16, float32]
sizes: {n: 4096}
inputs:
  step: 10
  W: {random: normal, seed: 0}
  G: {random: normal, seed: 1}
  M: {random: normal, seed: 2}
  V: {random: uniform, low: 0, high: 1, seed: 3}
