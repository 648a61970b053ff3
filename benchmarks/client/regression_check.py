"""Measures how often the regression check passes an unchanged suite, and detects a kernel with 1.5 times the work.

python -m benchmarks.client.regression_check [--trials 20] [--factor 1.5] [--directory DIR]

Every run is the real command. With --directory the baseline is kept, so that later runs test against the same one.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelpost_testing.service import running_service

ROWS = 512
KERNELS = {
    "gelu": "X: float16[rows, 2048]; Y = gelu(X)",
    "softmax": "X: float32[rows, 1024]; Y = softmax(X)",
    "matmul": "X: float32[rows, 256]; W: float32[256, 256]; Y = X @ W",
}


def _write_case(directory: Path, name: str, rows: int) -> Path:
    """Write the case for `KERNELS[name]` with `rows` rows, and return its path."""
    spec = KERNELS[name]
    inputs = {tensor: {"random": "normal"} for tensor in "XW" if f"{tensor}:" in spec}
    path = directory / f"{name}.yaml"
    path.write_text(json.dumps({"spec": spec, "sizes": {"rows": rows}, "inputs": inputs}))
    return path


def _run_test_command(url: str, directory: Path, path: Path, *extra_arguments: str) -> tuple[int, str]:
    """Run `kernelpost test` on `path` with the baseline, and return its exit status and its lines of timings."""
    arguments = ["test", str(path), "--url", url, "--baseline", str(directory / "baseline.json"), *extra_arguments]
    process = subprocess.run([sys.executable, "-m", "kernelpost", *arguments], capture_output=True, text=True)
    timing_lines = [line.replace(f"{directory}/", "") for line in process.stdout.splitlines() if " ms" in line]
    if not timing_lines:
        sys.exit(process.stdout + process.stderr)
    return process.returncode, "\n    ".join(timing_lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--factor", type=float, default=1.5)
    parser.add_argument("--directory", type=Path, metavar="DIR")
    options = parser.parse_args()
    pass_count = detection_count = 0
    with running_service() as service, tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        directory.mkdir(exist_ok=True)
        for name in KERNELS:
            _write_case(directory, name, ROWS)
        if not (directory / "baseline.json").exists():
            print(
                "baseline\n   ",
                _run_test_command(service.url, directory, directory, "--update-baseline")[1],
                file=sys.stderr,
            )
        for trial in range(options.trials):
            status, timings = _run_test_command(service.url, directory, directory)
            pass_count += status == 0
            name = list(KERNELS)[trial % len(KERNELS)]
            status, slowed_timings = _run_test_command(
                service.url, directory, _write_case(directory, name, round(ROWS * options.factor))
            )
            detection_count += status == 1 and "error[slower]" in slowed_timings
            _write_case(directory, name, ROWS)
            print(f"trial {trial + 1}\n    {timings}\n  with more work\n    {slowed_timings}", file=sys.stderr)
    print("| Trial | Result |\n|---|---|")
    print(f"| An unchanged suite of {len(KERNELS)} kernels passes | {pass_count} of {options.trials} |")
    print(f"| A kernel with {options.factor:g} times the work is caught | {detection_count} of {options.trials} |")


if __name__ == "__main__":
    main()
