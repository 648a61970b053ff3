"""Spec to typed IR to kernel source. Pure: no I/O and no device."""

import sys

# The passes recurse over expressions. A syntax tree may be 200 deep, at several frames a level.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))
