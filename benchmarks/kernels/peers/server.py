"""Calls the functions of one adapter module on request: `python -m benchmarks.kernels.peers.server MODULE`.

Each request and response is one line of JSON, on standard input and output.
"""

import importlib
import json
import os
import sys
from types import ModuleType
from typing import Any

from benchmarks.kernels.peers.protocol import NotApplicableError


def _is_device_usable(adapter: ModuleType) -> bool:
    try:
        if hasattr(adapter, "check_device"):
            adapter.check_device()
    except Exception:
        return False
    return True


def _handle_request(module_name: str, function: str, arguments: list[Any]) -> dict[str, Any]:
    try:
        adapter = importlib.import_module(module_name)
    except Exception as error:
        return {"not_applicable": f"{type(error).__name__}: {error}"}
    try:
        return {"result": getattr(adapter, function)(*arguments)}
    except NotApplicableError as error:
        return {"not_applicable": str(error)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}", "needs_restart": not _is_device_usable(adapter)}


def main() -> None:
    # Libraries print to standard output, so it is redirected and the responses use a duplicate of the pipe.
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        print(json.dumps(_handle_request(sys.argv[1], **json.loads(line))), file=responses, flush=True)


if __name__ == "__main__":
    main()
