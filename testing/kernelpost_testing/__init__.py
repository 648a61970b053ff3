"""Fixtures that the tests and the benchmarks share: real services, workers and Redis servers, and clients for them.

This package is not in the wheel, and imports neither `tests` nor `benchmarks`.
"""
