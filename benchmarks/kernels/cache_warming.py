"""Fills torch.compile's disk cache from several processes before any case is timed."""

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from benchmarks.kernels.adapter_process import PEER_ENVIRONMENT, PEER_MODULES, AdapterError, AdapterProcess
from benchmarks.kernels.peers.protocol import CaseDescription, NotApplicableError

_MAX_PROCESS_COUNT = 14
_RESERVED_CORE_COUNT = 2
_TIMEOUT_S = 120


def warm_torch_compile(python: str, cases: Sequence[CaseDescription]) -> None:
    """Compile `cases` in order for up to 120 s. Do nothing if fewer than two cores are spare."""
    unique_cases = {(case["program"], case["dtype"], *case["sizes"].values()): case for case in cases}
    process_count = min((os.process_cpu_count() or 1) - _RESERVED_CORE_COUNT, _MAX_PROCESS_COUNT, len(unique_cases))
    if process_count < 2:
        return
    pending_cases = iter(list(unique_cases.values()))

    def compile_pending_cases(process: AdapterProcess) -> None:
        for case in pending_cases:
            # A failure recurs, and is reported, when the case is timed.
            with contextlib.suppress(AdapterError, NotApplicableError):
                process.call_function("warm_compile_cache", case)

    module = PEER_MODULES["torch.compile"]
    processes = [AdapterProcess(python, module, _TIMEOUT_S, PEER_ENVIRONMENT) for _ in range(process_count)]
    with ThreadPoolExecutor(process_count) as executor:
        try:
            wait([executor.submit(compile_pending_cases, process) for process in processes], _TIMEOUT_S)
        finally:
            for process in processes:
                process.close()
