spec: "A: T[n]; B = A * 2"
matrix:
  dtype: [float16, float32]
  sizes.n: [4096]
inputs:
  A: {random: normal}
