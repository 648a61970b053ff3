"""`kernelpost serve`: runs the API, by default with a private Redis and local workers. No child process outlives it."""

import contextlib
import errno
import json
import queue
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from kernelpost_hosting import HostingError
from kernelpost_hosting.preflight import format_device_lines, make_worker_group, require_opened_device, require_redis
from kernelpost_hosting.private_redis import get_default_data_dir, run_private_redis
from kernelpost_hosting.process_restarter import ProcessRestarter
from kernelpost_schemas import logs
from kernelpost_service import server
from kernelpost_service.settings import ServiceSettings
from kernelpost_workers.processes import Channel, spawn_module
from kernelpost_workers.supervision.discovery_process import DiscoveryProcess
from kernelpost_workers.supervision.worker_group import WORKER_GROUP_MODULE, WorkerGroup

_EXAMPLE_JOB = {"spec": "A: float16[n]; B: int32[m]; C[i] = A[B[i]]", "inputs": {"A": [0.5, 1.5, 2.5], "B": [2, 0]}}
_DRAIN_TIMEOUT_S = 5


def run_service(
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    redis_url: str | None = None,
    data_dir: Path | None = None,
    max_workers: int | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. Raise `HostingError` if a setting, the port, Redis or every device is unusable."""
    logs.configure_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        settings = _load_settings(host, port)
        listener = stack.enter_context(_open_listener(host, port))
        # Discovery runs while Redis starts.
        discovery_process = DiscoveryProcess(None) if max_workers != 0 else None
        if redis_url:
            require_redis(redis_url)
        url = redis_url or stack.enter_context(run_private_redis(data_dir or get_default_data_dir()))
        # An operator's URL is not printed, because it may contain a password.
        device_lines = [f"none here; add some with `kernelpost worker --redis {'URL' if redis_url else url}`"]
        if discovery_process:
            group = make_worker_group(url, discovery_process.wait_for_result(), max_devices=max_workers)
            device_lines = format_device_lines(stack.enter_context(_run_worker_group(group)))
        banner = _format_banner(listener, device_lines, has_api_keys=bool(settings.api_keys))
        settings = settings.model_copy(update={"redis": url, "port": listener.getsockname()[1]})
        server.run(settings, listener, lambda: print(banner, flush=True))


def _load_settings(host: str, port: int) -> ServiceSettings:
    """Validate the settings before anything starts. `redis` is left empty, since a private Redis has no URL yet."""
    try:
        return ServiceSettings(redis="", host=host, port=port)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        subject = f"KERNELPOST_{str(first_error['loc'][0]).upper()} is wrong" if first_error["loc"] else "Cannot start"
        raise HostingError(f"{subject}: {first_error['msg'].removeprefix('Value error, ')}.") from None


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise HostingError(f"Port {port} is in use; give another with `--port`, or `--port 0` for any.") from None
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise HostingError(
            f"Cannot listen on {host}, port {port} ({reason}); give another `--host` or `--port`."
        ) from None


@contextlib.contextmanager
def _run_worker_group(group: WorkerGroup) -> Iterator[WorkerGroup]:
    """Run `group` in a child process, where a busy API cannot delay lease renewals. Yield the devices that opened."""
    startup_reports: queue.SimpleQueue[WorkerGroup | None] = queue.SimpleQueue()

    def receive_startup_report(channel: Channel) -> None:
        with contextlib.closing(channel):
            try:
                channel.send(group)
                startup_reports.put(channel.receive())
            except EOFError, ConnectionError:
                startup_reports.put(None)

    def start_process() -> subprocess.Popen[bytes]:
        process, channel_socket = spawn_module(WORKER_GROUP_MODULE, signal.SIGQUIT)
        threading.Thread(target=receive_startup_report, args=(Channel(channel_socket),), daemon=True).start()
        return process

    restarter = ProcessRestarter("The workers' process", start_process)
    try:
        yield require_opened_device(startup_reports.get())
    finally:
        restarter.stop((signal.SIGTERM, _DRAIN_TIMEOUT_S), (signal.SIGQUIT, 3))


def _format_banner(listener: socket.socket, device_lines: list[str], *, has_api_keys: bool) -> str:
    """Return the startup text: the service's URL, its devices and a `curl` command that runs a job."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    header_option = ' -H "Authorization: Bearer $KERNELPOST_API_KEY"' if has_api_keys else ""
    curl_command = f"curl {url}/v1/jobs{header_option} -H 'Prefer: wait=60' -d '{json.dumps(_EXAMPLE_JOB)}'"
    indented_lines = [f"  {line}" for line in device_lines]
    return "\n".join((f"Kernelpost is at {url}", "Devices:", *indented_lines, "Try:", f"  {curl_command}"))
