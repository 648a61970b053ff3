"""Benchmarks of the service over loopback: `latency`, `concurrency`, `transfer` and `redis_client`."""
