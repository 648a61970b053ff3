"""Declares the command line's commands and options.

The implementations are imported lazily, so `--help` loads only typer. A parameter's name also names its `KERNELPOST_*`
variable, and so must not change.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from kernelpost.defaults import DEFAULT_URL
lazy from kernelpost.cli.job import check_spec, list_devices, run_job
lazy from kernelpost.cli.request import CommandRequest
lazy from kernelpost.cli.terminal import Terminal
lazy from kernelpost.cli.test import run_suite
lazy from kernelpost.client import Client
lazy from kernelpost.suite.runner import CaseRunner

app = typer.Typer(
    help="Compile and run tensor kernels on remote GPUs.",
    epilog="Exit status: 0 passed, 1 a job or case failed, 2 wrong usage, 3 the service or a device was not available.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
# The prefix is set per command to give KERNELPOST_URL. Set on the group, it would give KERNELPOST_RUN_URL.
command = app.command(context_settings={"auto_envvar_prefix": "KERNELPOST"})

# Typer reads these annotations at run time, and does not resolve `type` aliases.
Url = Annotated[str, Option(metavar="URL", help="The service.")]
ApiKey = Annotated[str | None, Option(metavar="SECRET", help="The key, if the service needs one.")]
SpecFile = Annotated[Path, Argument(metavar="FILE", help="A spec, a .yaml case, or - for standard input.")]
Target = Annotated[Literal["auto", "cuda", "opencl"] | None, Option(help="Where to run; auto prefers a GPU.")]
Device = Annotated[str | None, Option(metavar="NAME", help="Part of a device's name.")]
DType = Annotated[str | None, Option("--dtype", metavar="DTYPE", help="What T means.")]
Sizes = Annotated[list[str] | None, Option("--size", "-s", metavar="NAME=N", help="A size that no input gives.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _omit_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


@command
def run(
    file: SpecFile,
    input: Annotated[
        list[str] | None,
        Option(
            "--input",
            "-i",
            metavar="[NAME=]VALUE",
            help="A=a.npy (or .npz, .safetensors, .json), A=FILE:KEY, A=[1,2], A=normal, A=uniform, A='{fill: 1}'; "
            "or a file whose tensors are named after the inputs.",
        ),
    ] = None,
    random: Annotated[bool, Option("--random", help="Generate each input that is not given.")] = False,
    output: Annotated[
        list[str] | None,
        Option("--output", "-o", metavar="[NAME=]FILE", help="Save to a .npy, .npz, .safetensors or .json file."),
    ] = None,
    size: Sizes = None,
    dtype: DType = None,
    target: Target = None,
    device: Device = None,
    precision: Annotated[
        Literal["wide", "strict", "fast"] | None,
        Option(help="strict rounds after each operation; fast may round matmul operands."),
    ] = None,
    f16: Annotated[
        Literal["auto", "native", "promote", "software"] | None, Option(help="The float16 strategy.")
    ] = None,
    verify: Annotated[bool, Option("--verify", help="Compare with the reference evaluation.")] = False,
    benchmark: Annotated[bool, Option("--benchmark", help="Time repeated runs of the kernels.")] = False,
    tune: Annotated[bool, Option("--tune", help="Search for the fastest schedule first.")] = False,
    compile_only: Annotated[bool, Option("--compile-only", help="Compile, and run nothing.")] = False,
    arch: Annotated[str | None, Option(metavar="sm_NN", help="The CUDA architecture to compile for.")] = None,
    show: Annotated[
        str | None, Option(metavar="WHAT", help="Print source, ptx, log, stages, or the stage of that name.")
    ] = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="The job's time limit.")] = None,
    json: Json = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Run a spec."""
    fields = _omit_none(dtype=dtype, target=target, device=device, precision=precision, f16=f16, arch=arch)
    fields |= _omit_none(timeout_s=timeout, run=False if compile_only else None)
    flags = {"verify": verify, "benchmark": benchmark, "tune": tune, "artifacts": show is not None}
    fields |= {name: True for name, is_enabled in flags.items() if is_enabled}
    with Terminal(json) as terminal:
        request = CommandRequest(file, fields, size or [], input or [])
        run_job(Client(url, api_key), terminal, request, output or [], random=random, show=show)


@command
def check(
    file: SpecFile,
    size: Sizes = None,
    dtype: DType = None,
    json: Json = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Parse and type a spec without running it."""
    with Terminal(json) as terminal:
        check_spec(Client(url, api_key), terminal, CommandRequest(file, _omit_none(dtype=dtype), size or [], []))


@command
def test(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Cases, or directories of *.yaml and *.yml cases.")],
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write a JUnit XML report.")] = None,
    baseline: Annotated[Path | None, Option(metavar="FILE", help="Fail cases that are slower than in this.")] = None,
    update_baseline: Annotated[bool, Option("--update-baseline", help="Record the timings there instead.")] = False,
    target: Target = None,
    device: Device = None,
    jobs: Annotated[int, Option("--jobs", "-j", min=1, metavar="N", help="The number of concurrent jobs.")] = 8,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Run a suite of YAML cases.

    --target and --device apply to the cases that name none.
    """
    with Terminal() as terminal:
        runner = CaseRunner(Client(url, api_key), jobs, _omit_none(target=target, device=device))
        status = run_suite(runner, terminal, paths, junit, baseline, update=update_baseline)
    raise typer.Exit(status)


@command
def devices(json: Json = False, url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """List the service's devices."""
    with Terminal(json) as terminal:
        list_devices(Client(url, api_key), terminal)


@contextmanager
def _handle_hosting_errors() -> Iterator[None]:
    """Check that the extra `server` is installed, and turn a `HostingError` into one line and exit status 3."""
    from kernelpost_hosting import HostingError, require_server_extra

    try:
        require_server_extra()
        yield
    except HostingError as failure:
        typer.echo(f"error: {failure}", err=True)
        raise typer.Exit(3) from None


@command
def serve(
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs API keys.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="PORT", help="0 takes any free one.")] = 8000,
    redis: Annotated[str | None, Option(metavar="URL", help="Without it, a private Redis is started.")] = None,
    data_dir: Annotated[Path | None, Option(metavar="DIR", help="Where the private Redis keeps its data.")] = None,
    workers: Annotated[int | None, Option(min=0, metavar="N", help="At most N; by default one per device.")] = None,
) -> None:
    """Start the API, the playground and local workers."""
    with _handle_hosting_errors():
        from kernelpost_hosting.serve import run_service

        run_service(host=host, port=port, redis_url=redis, data_dir=data_dir, max_workers=workers)


@command
def worker(
    redis: Annotated[str, Option(metavar="URL", help="The service's Redis.")],
    target: Annotated[Literal["cuda", "opencl"] | None, Option(help="Use only these devices.")] = None,
    max_devices: Annotated[int | None, Option(min=1, metavar="N", help="Use at most N devices, GPUs first.")] = None,
) -> None:
    """Start workers for this machine's devices."""
    with _handle_hosting_errors():
        from kernelpost_hosting.worker import run_workers

        run_workers(redis_url=redis, target=target, max_devices=max_devices)


@command
def install_cuda(
    cuda_version: Annotated[
        str | None, Option(metavar="MAJOR.MINOR", help="By default, the newest that the driver and the GPUs support.")
    ] = None,
) -> None:
    """Install NVRTC and build PyCUDA for this machine's NVIDIA GPUs.

    It needs g++, but no CUDA toolkit.
    """
    with _handle_hosting_errors():
        from kernelpost_hosting.install_cuda import install_cuda_packages

        install_cuda_packages(cuda_version)


def main() -> None:
    """Run the command line. A character that standard output cannot encode is escaped, not fatal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="kernelpost")
