spec: "A: float32[n]; B = -A"
inputs: {A: [1, 2]}
---
name: größte   Zahl
matrix:
  spec: ["A: float32[n]; largest_element_of_the_input = max(A)"]
inputs: {A: [1, 2]}
