"""Adapters for the libraries that Kernelpost is compared with, and the server that runs one of them in a process.

This package runs under `--peer-python`. It must be valid Python 3.12 and import nothing else of the project.

An adapter module has these functions, whose arguments and results are JSON values:

- `get_version()`
- `prepare_case(peer, case, sample_path)` compiles the program, runs it once and saves a sample of its output.
- `measure_case(peer)` returns the median time in milliseconds of the program that was prepared last.
- `check_device()`, which is optional, raises if an error has made the process's device unusable.
"""
