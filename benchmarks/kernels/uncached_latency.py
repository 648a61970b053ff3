"""Times a softmax that is in no cache, from submission to result, through the HTTP API and with torch.compile.

python -m benchmarks.kernels.uncached_latency [--peer-python PYTHON]
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import closing, suppress

import numpy as np

from benchmarks.kernels.adapter_process import PEER_ENVIRONMENT, PEER_MODULES, AdapterProcess
from benchmarks.kernels.peers.protocol import Array, NotApplicableError, TensorFile
from kernelpost import Client
from kernelpost_testing.service import running_service

_SAMPLE_COUNT = 5
_PEER_TIMEOUT_S = 120


def _measure_job(client: Client, array: Array, scale: float) -> dict[str, float]:
    start_time = time.perf_counter()
    result = client.run(f"X: float32[r, c]; Y = softmax(X * {scale})", {"X": array})
    total_ms = 1e3 * (time.perf_counter() - start_time)
    exponentials = np.exp(array.astype(np.float64) * scale)
    np.testing.assert_allclose(result.outputs["Y"], exponentials / exponentials.sum(1, keepdims=True), rtol=1e-4)
    return {"Kernelpost": total_ms, "Kernelpost without the device's compiler": total_ms - result.timings.compile_ms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable, metavar="PYTHON", help="default: this one")
    peer_python = parser.parse_args().peer_python
    array = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    samples = []
    with (
        running_service() as service,
        Client(service.url) as client,
        closing(AdapterProcess(peer_python, PEER_MODULES["torch.compile"], _PEER_TIMEOUT_S, PEER_ENVIRONMENT)) as peer,
        tempfile.NamedTemporaryFile() as input_file,
    ):
        on_gpu = any(device.kind == "gpu" for device in client.devices())
        array.tofile(input_file.name)
        tensor = TensorFile(path=input_file.name, dtype="float32", shape=list(array.shape), offset=0)
        # The scales are unseeded because torch.compile's cache persists between runs. The first sample is a warm-up.
        for scale in np.random.default_rng().uniform(1, 2, _SAMPLE_COUNT + 1).tolist():
            samples.append(_measure_job(client, array, scale))
            with suppress(NotApplicableError):
                samples[-1]["torch.compile"] = peer.call_function("measure_uncached_softmax_ms", scale, tensor, on_gpu)
    for name in samples[0]:
        print(f"{name}: {statistics.median(sample[name] for sample in samples[1:]):.1f} ms")


if __name__ == "__main__":
    main()
