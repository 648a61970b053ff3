"""The CUDA language, and the templates that need NVIDIA hardware. The other templates are those of `backends.gpu`."""
