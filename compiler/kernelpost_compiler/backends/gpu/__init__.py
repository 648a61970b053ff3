"""Templates and heuristics for any GPU. They are correct on CUDA and on every OpenCL device."""
