"""The OpenCL language: its dialect, intrinsics, conversions and workarounds. Both template families can use it."""
