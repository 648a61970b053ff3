"""Evaluates the boxes of a stage on several cores. NumPy releases the interpreter lock, so threads are enough."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

MAX_THREAD_COUNT = 8
"""Past this, the threads mostly wait for the interpreter lock."""

_get_blas_controller = cache(ThreadpoolController)


def map_in_order[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map(function, items)` in parallel, holding only a few results that have not been consumed."""
    thread_count = min(os.process_cpu_count() or 1, MAX_THREAD_COUNT, len(items))
    if thread_count <= 1:
        yield from map(function, items)
        return
    # BLAS's own threads would compete with these for the same cores.
    with _get_blas_controller().limit(limits=1), ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(np.errstate(all="ignore")(function), items, buffersize=2 * thread_count)
