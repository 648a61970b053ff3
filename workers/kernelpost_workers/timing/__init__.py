"""Benchmarks and tunes plans. Every reported time is measured by the device, not by the host."""
