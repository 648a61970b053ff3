"""Templates, heuristics and math functions for CPUs, whose threads have wide vectors and large caches."""
