"""Benchmarks generated kernels against PyTorch, torch.compile, XLA, tinygrad and CLBlast."""
