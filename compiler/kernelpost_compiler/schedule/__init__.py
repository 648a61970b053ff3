"""Decides which stages share a kernel, which template emits each kernel, and where tensors are stored."""
