"""Benchmarks of the client, the command line and the regression check, against a service on this machine."""
