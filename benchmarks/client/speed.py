"""Measures the client's overhead per job, its transfer rate relative to curl, and the duration of commands.

python -m benchmarks.client.speed [--only PART...] [--mib 256] [--jobs 1000] [--cases 200]
"""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kernelpost import Client
from kernelpost_schemas.tensors.values import to_base64
from kernelpost_testing.service import running_service

type Row = tuple[str, str]
"""The name of a measurement, and its formatted result."""

DOUBLE = "A: float32[n]; B = A * 2"
KERNELPOST = [sys.executable, "-m", "kernelpost"]


def _measure_medians(repeats: int, *actions: Callable[[], object]) -> list[float]:
    """Return each action's median time in seconds. The actions are interleaved, and the first run is discarded."""
    samples: list[list[float]] = [[] for _ in actions]
    for _ in range(1 + repeats):
        for action, durations in zip(actions, samples, strict=True):
            start = time.perf_counter()
            action()
            durations.append(time.perf_counter() - start)
    return [statistics.median(durations[1:]) for durations in samples]


def _run_command(*arguments: object) -> str:
    return subprocess.check_output(list(map(str, arguments)), text=True)


def measure_overhead(client: Client, directory: Path, options: argparse.Namespace) -> Iterator[Row]:
    """Compare `Client.run` with a minimal client, which sends a prebuilt body and does not parse the response."""
    a = np.random.default_rng(0).standard_normal(1024, np.float32)
    body = json.dumps({"spec": DOUBLE, "inputs": {"A": to_base64(a)}}).encode()
    connection = http.client.HTTPConnection(client.url.removeprefix("http://"))

    def run_raw_http() -> None:
        connection.request("POST", "/v1/jobs", body, {"Prefer": "wait=60", "Content-Type": "application/json"})
        assert b'"succeeded"' in connection.getresponse().read()

    assert np.array_equal(client.run(DOUBLE, {"A": a}).outputs["B"], a * 2)
    client_s, raw_http_s = _measure_medians(
        options.jobs, lambda: client.run(DOUBLE, {"A": a}).outputs["B"], run_raw_http
    )
    result_text = f"{(client_s - raw_http_s) * 1e3:.2f} ms ({client_s * 1e3:.2f} against {raw_http_s * 1e3:.2f})"
    yield "added to a job of 1,024 elements", result_text


def measure_transfer(client: Client, directory: Path, options: argparse.Namespace) -> Iterator[Row]:
    """Compare throughput with curl, which reads a cached file and discards its download. The client uses arrays."""
    a = np.random.default_rng(0).random(options.mib << 18, np.float32)
    np.save(directory / "a.npy", a)
    curl = ["curl", "--silent", "--show-error", "--fail", "--noproxy", "*"]
    spec = "A: float32[n]; t = A[-1]"

    def upload() -> None:
        result = client.run(spec, {"A": a})
        assert result.outputs["t"] == a[-1]
        client.delete(result)

    def curl_upload() -> None:
        parts = ["--form-string", f"job={json.dumps({'spec': spec})}", "--form", f"A=@{directory}/a.npy"]
        job = json.loads(_run_command(*curl, "--header", "Prefer: wait=60", *parts, f"{client.url}/v1/jobs"))
        assert job["outputs"]["t"]["data"] == a[-1]
        client.delete(job["id"])

    def make_row(label: str, client_s: float, curl_s: float) -> Row:
        megabytes = a.nbytes / 1e6
        result_text = (
            f"{curl_s / client_s:.0%} of curl ({megabytes / client_s:.0f} against {megabytes / curl_s:.0f} MB/s)"
        )
        return f"{options.mib} MiB {label}", result_text

    yield make_row("up, to the job's end", *_measure_medians(options.repeats, upload, curl_upload))

    stored = client.run(DOUBLE, {"A": a})
    assert np.array_equal(stored.outputs["B"], a * 2)
    url = f"{client.url}{stored.job.outputs['B'].url}?format=raw"
    downloads = (lambda: client.job(stored.id).outputs["B"], lambda: _run_command(*curl, "--output", "/dev/null", url))
    yield make_row("down", *_measure_medians(options.repeats, *downloads))
    client.delete(stored)


def measure_suite(client: Client, directory: Path, options: argparse.Namespace) -> Iterator[Row]:
    """Time `kernelpost test`, including its start-up, on verified cases of ten programs, one case per file."""
    functions = ["exp", "tanh", "abs", "sigmoid", "relu", "gelu", "sin", "softmax", "sum", "max"]
    for index in range(options.cases):
        spec = f"A: float16[1024]; B = {functions[index % len(functions)]}(A)"
        (directory / f"{index}.yaml").write_text(f'spec: "{spec}"\ninputs:\n  A: {{random: normal, seed: {index}}}\n')
    (seconds,) = _measure_medians(
        options.repeats, lambda: _run_command(*KERNELPOST, "test", directory, "--url", client.url)
    )
    yield f"a cached suite of {options.cases} cases", f"{seconds:.2f} s"


def measure_startup(client: Client, directory: Path, options: argparse.Namespace) -> Iterator[Row]:
    """Time `kernelpost --help`."""
    (seconds,) = _measure_medians(3 * options.repeats, lambda: _run_command(*KERNELPOST, "--help"))
    yield "kernelpost --help", f"{seconds * 1e3:.0f} ms"


def main() -> None:
    parts = {
        part.__name__.removeprefix("measure_"): part
        for part in (measure_overhead, measure_transfer, measure_suite, measure_startup)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print("| Measured | Median |\n|---|---|")
    with running_service() as service, Client(service.url) as client, tempfile.TemporaryDirectory() as directory:
        for name in options.only:
            for row in parts[name](client, Path(directory), options):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
