"""Measures uploads and downloads of large tensors and the check of a large spec, and their effect on other clients.

    python -m benchmarks.service.transfer [--mib 25 256] [--repeats 3]

The service has its default settings, so an upload ends when Redis has written it to disk.
"""

import argparse
import asyncio
import filecmp
import hashlib
import json
import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from benchmarks.service.http_client import (
    WAIT_HEADER,
    Connection,
    Response,
    check_small_job_responses,
    get_median_ms,
    get_percentile_ms,
    print_table,
)
from kernelpost_testing.service import Service, running_service

MIB = 1 << 20
JOB = json.dumps({"spec": "A: float32[n]; B = -A"})


@dataclass
class Measurements:
    seconds: list[float] = field(default_factory=list)
    health_responses: list[Response] = field(default_factory=list)
    job_responses: list[Response] = field(default_factory=list)
    peak_mib: float = 0


class TransferBenchmark:
    def __init__(self, service: Service, probe_connections: tuple[Connection, Connection]) -> None:
        self.measurements: dict[tuple[str, int], Measurements] = defaultdict(Measurements)
        self._url, self._probe_connections = service.url, probe_connections
        self._proc_directory = Path(f"/proc/{service.process.pid}")
        self._idle_mib = self._read_memory_mib("VmRSS")

    def _read_memory_mib(self, name: str) -> float:
        return int((self._proc_directory / "status").read_text().partition(f"{name}:")[2].split()[0]) / 1024

    async def measure_curl(self, name: str, size: int, path: str, *options: str | Path) -> bytes:
        """Time one curl request, while two probes request `/healthz` and a small job up to 50 times a second each."""
        measurements = self.measurements[name, size]
        (self._proc_directory / "clear_refs").write_text("5")  # Resets VmHWM, the peak resident size.
        start_time = time.perf_counter()
        command = "curl", "-sS", "--fail-with-body", "--noproxy", "*", self._url + path, *options
        curl = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)

        async def run_probe(responses: list[Response], send_probe: Any) -> None:
            while curl.returncode is None:
                responses.append(await send_probe())
                await asyncio.sleep(0.02)

        health_connection, job_connection = self._probe_connections
        probes = asyncio.gather(
            run_probe(measurements.health_responses, lambda: health_connection.send_request("GET /healthz")),
            run_probe(measurements.job_responses, job_connection.run_small_job),
        )
        output, _ = await curl.communicate()
        measurements.seconds.append(time.perf_counter() - start_time)
        await probes
        if curl.returncode:
            raise SystemExit(f"{name} failed: {output[:500]!r}")
        measurements.peak_mib = max(measurements.peak_mib, self._read_memory_mib("VmHWM") - self._idle_mib)
        return output

    async def measure_round_trip(self, directory: Path, mib: int, seed: int) -> None:
        """Upload `mib` MiB as a blob and in a form, and download and check the job's output."""
        array = np.random.default_rng(seed).random(mib * MIB // 4, np.float32)
        input_path, expected_path, actual_path = (
            directory / "input.npy",
            directory / "expected.npy",
            directory / "actual.npy",
        )
        np.save(input_path, array)
        np.save(expected_path, -array)
        sha256 = hashlib.sha256(input_path.read_bytes()).hexdigest()
        control, size = self._probe_connections[0], array.nbytes

        await self.measure_curl("Upload as a blob", size, f"/v1/blobs/{sha256}", "-T", input_path)
        accepted = await self.measure_curl(
            "Upload in a form", size, "/v1/jobs", "--form-string", f"job={JOB}", "-F", f"A=@{input_path}"
        )
        path = f"/v1/jobs/{json.loads(accepted)['id']}"
        await control.send_request(f"GET {path}", b"", WAIT_HEADER)
        await self.measure_curl("Download", size, f"{path}/outputs/B", "-o", actual_path)
        if not filecmp.cmp(actual_path, expected_path, shallow=False):
            raise SystemExit("the downloaded output differs from the expected one")
        await control.send_request(f"DELETE {path}")

    async def measure_spec_check(self, directory: Path, seed: int) -> None:
        lines = ["X0: float32[n]", *(f"X{k + 1} = X{k} * {seed + 2} + 1" for k in range(20_000))]
        spec = "\n".join(lines)[: 256 << 10].rpartition("\n")[0]
        (directory / "check.json").write_text(json.dumps({"spec": spec}))
        await self.measure_curl("Check a 256 KiB spec", 0, "/v1/check", "--data-binary", f"@{directory / 'check.json'}")


async def measure_transfers(service: Service, directory: Path, sizes: list[int], repeats: int) -> None:
    probe_connections = await Connection.connect(service.url), await Connection.connect(service.url)
    check_small_job_responses([await probe_connections[1].run_small_job() for _ in range(20)])
    benchmark = TransferBenchmark(service, probe_connections)
    for seed in range(repeats):
        for mib in sizes:
            await benchmark.measure_round_trip(directory, mib, seed)
        await benchmark.measure_spec_check(directory, seed)
    rows = []
    for (name, size), measurements in sorted(benchmark.measurements.items()):
        check_small_job_responses(measurements.job_responses)
        seconds = statistics.median(measurements.seconds)
        label, speed = (f"{name}, {size // MIB} MiB", f"{size / seconds / 1e6:.0f}") if size else (name, "")
        probe_latencies = (
            f"{get_median_ms(responses):.1f}, {get_percentile_ms(responses, 100):.0f}"
            for responses in (measurements.health_responses, measurements.job_responses)
        )
        rows.append((label, f"{seconds:.2f}", speed, f"{measurements.peak_mib:.0f}", *probe_latencies))
    headings = (
        "",
        "Median s",
        "MB/s",
        "API's peak MiB above idle",
        "/healthz ms: median, worst",
        "Small job ms: median, worst",
    )
    print_table(headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, nargs="+", default=[25, 256])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with running_service() as service, tempfile.TemporaryDirectory() as directory:
        uvloop.run(measure_transfers(service, Path(directory), options.mib, options.repeats))


if __name__ == "__main__":
    main()
