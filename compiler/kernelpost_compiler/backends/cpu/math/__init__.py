"""Float functions in few vector instructions, since those of CPU runtimes are slow.

See `legalize.approximation` for how the coefficients were fitted.
"""
