"""Implements `kernelpost run`, `check` and `devices`.

A job that fails verification still prints and saves its outputs.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelpost import tensor_files
from kernelpost.cli import summary
from kernelpost.cli.request import CommandRequest, split_name
from kernelpost.cli.terminal import Terminal
from kernelpost.client import Client
from kernelpost.errors import UnavailableError, UsageError
from kernelpost.result import JobError, Result
from kernelpost_schemas.check import CheckResult
from kernelpost_schemas.diagnostics import suggest_name
from kernelpost_schemas.jobs import Artifacts, JobEvent

_RANDOM_INTEGER_LIMIT = 10


class _Destination(NamedTuple):
    """One `--output` option."""

    name: str | None
    """None for every output."""
    path: Path


def run_job(
    client: Client,
    terminal: Terminal,
    request: CommandRequest,
    outputs: Sequence[str],
    *,
    random: bool,
    show: str | None,
) -> None:
    """Run the request, print its result, and save the files that the `--output` values in `outputs` name."""
    destinations = [_parse_destination(text) for text in outputs]
    _bind_request(terminal, request)
    if random or destinations or request.input_files:
        signature = _fetch_signature(client, request)
        _check_destinations(destinations, signature, runs=request.fields.get("run", True))
        for notice in request.read_input_files(signature.inputs):
            terminal.print_stderr(notice)
        if random:
            request.fields["inputs"] = _make_random_inputs(signature) | request.fields["inputs"]
    try:
        with terminal.show_progress("submitting") as report_progress:
            result = client.run(
                **request.fields, download=False, on_progress=lambda event: report_progress(_format_event(event))
            )
    except JobError as job_error:
        if job_error.result.outputs or (show and job_error.result.artifacts):
            _report_result(terminal, request, job_error.result, destinations, show)
        raise
    _report_result(terminal, request, result, destinations, show)
    if terminal.as_json:
        terminal.print_json(result.job.model_dump(mode="json"))


def _bind_request(terminal: Terminal, request: CommandRequest) -> None:
    """Make `terminal` locate errors in the request's source file, and print the request's notice."""
    terminal.format_error = lambda job_error: request.format_diagnostics(job_error.errors)
    if request.notice:
        terminal.print_stderr(request.notice)


def _fetch_signature(client: Client, request: CommandRequest) -> CheckResult:
    """Return the spec's inputs and outputs, as `/v1/check` types them."""
    options = {name: request.fields.get(name) for name in ("dtype", "sizes", "precision")}
    return client.check(request.fields["spec"], **options)


def _make_random_inputs(signature: CheckResult) -> dict[str, Any]:
    """Return a generator for each input: normal values for a float, and small non-negative values otherwise."""
    return {
        name: {"random": "normal"}
        if tensor.dtype.is_float
        else {"random": "uniform", "high": min(_RANDOM_INTEGER_LIMIT, tensor.dtype.limits[1] + 1)}
        for name, tensor in signature.inputs.items()
    }


def _format_event(event: JobEvent) -> str:
    """Return a progress line such as `running: compile`."""
    return ": ".join(filter(None, [event.status, event.phase, event.detail]))


def _parse_destination(text: str) -> _Destination:
    """Parse the option `--output [NAME=]FILE`."""
    name, file = split_name(text)
    if not file.lower().endswith(tensor_files.SUFFIXES):
        raise UsageError(f"--output takes {tensor_files.FILE_KINDS}, not `{file}`")
    return _Destination(name, Path(file).expanduser())


def _check_destinations(destinations: Sequence[_Destination], signature: CheckResult, *, runs: bool) -> None:
    """Validate the `--output` options before the job runs, so that a mistake does not waste a long run."""
    names = list(signature.outputs)
    if len({path.resolve() for _, path in destinations}) < len(destinations):
        raise UsageError("--output names one file twice; give the file with no NAME= to save every output in it")
    for name, path in destinations:
        if not runs:
            raise UsageError("a job that only compiles has no outputs to save")
        if name is not None and name not in names:
            raise UsageError(f"the spec has no output `{name}`; {suggest_name(name, names) or f'it has {names}'}")
        if name is None and len(names) > 1 and path.suffix.lower() == ".npy":
            raise UsageError(f"a .npy file holds one tensor; write {names[0]}={path}, or use a .safetensors file")


def _report_result(
    terminal: Terminal, request: CommandRequest, result: Result, destinations: Sequence[_Destination], show: str | None
) -> None:
    """Print the warnings and notes, save the outputs, and unless the output is JSON, print the artifact and summary."""
    if non_errors := [item for item in result.diagnostics if item.severity != "error"]:
        terminal.print_stderr(request.format_diagnostics(non_errors))
    for name, path in destinations if result.outputs else []:
        tensors = result.outputs if name is None else {name: result.outputs[name]}
        tensor_files.write_tensors(path, tensors, named=name is None)
    if terminal.as_json:
        return
    if show is not None and result.artifacts:
        terminal.print_code(*_select_artifact(result.artifacts, show))
        terminal.stdout = terminal.stderr  # Keep standard output for the artifact, so that it can be piped.
    summary.print_summary(terminal, result)


def _select_artifact(artifacts: Artifacts, name: str) -> tuple[str, str]:
    """Return the text and the language of the artifact that `--show` names."""
    stages = {stage.name: stage.text for stage in artifacts.stages}
    all_stages = "\n\n".join(f"# {stage.name}\n{stage.text.rstrip()}" for stage in artifacts.stages)
    artifacts_by_name = {stage_name: (text, "python") for stage_name, text in stages.items()} | {
        "stages": (all_stages, "python"),
        "source": (artifacts.source, "cuda"),
        "log": (artifacts.log, "text"),
    }
    if artifacts.ptx is not None:
        artifacts_by_name["ptx"] = (artifacts.ptx, "ptx")
    elif name == "ptx":
        raise UsageError("only CUDA has PTX; add --target cuda, and with no GPU, --compile-only --arch sm_90")
    if name not in artifacts_by_name:
        raise UsageError(f"--show takes one of {', '.join(artifacts_by_name)}, not `{name}`")
    return artifacts_by_name[name]


def check_spec(client: Client, terminal: Terminal, request: CommandRequest) -> None:
    """Print the types of the spec's inputs and outputs."""
    _bind_request(terminal, request)
    signature = _fetch_signature(client, request)
    if signature.diagnostics:
        terminal.print_stderr(request.format_diagnostics(signature.diagnostics))
    if terminal.as_json:
        terminal.print_json(signature.model_dump(mode="json"))
        return
    rows = [
        [name, role, f"{tensor.dtype}[{', '.join(tensor.dims)}]" if tensor.dims else tensor.dtype]
        for role, tensors in (("input", signature.inputs), ("output", signature.outputs))
        for name, tensor in tensors.items()
    ]
    terminal.print_table(["tensor", "role", "type"], rows)


def list_devices(client: Client, terminal: Terminal) -> None:
    """Print the devices that have a live worker. Raise `UnavailableError` if there is none."""
    devices = client.devices()
    if not devices:
        raise UnavailableError(f"{client.url} has no device; start one with `kernelpost worker`")
    if terminal.as_json:
        terminal.print_json({"devices": [device.model_dump(mode="json") for device in devices]})
        return
    rows = []
    for device in devices:
        capability_names = ("native_half", "float64", "subnormals", "exact_division")
        capabilities = ", ".join(name for name in capability_names if getattr(device, name))
        target = f"{device.target} {device.arch or ''}".strip()
        load = [str(device.workers), str(device.queued)]
        rows.append([device.name, target, device.kind, f"{device.memory_bytes / 2**30:.1f} GiB", *load, capabilities])
    terminal.print_table(["name", "target", "kind", "memory", "workers", "queued", "has"], rows)
