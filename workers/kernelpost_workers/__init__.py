"""Workers claim jobs from the store and run them on a device.

`supervision` holds leases and never loads a driver, `execution` runs one job in a process that may be killed at any
time, `timing` benchmarks and tunes, and `devices` wraps CUDA and OpenCL. Each imports only those listed after it.
"""
