"""`kernelpost serve` and `kernelpost worker`, as a user starts and stops them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from kernelpost_hosting import HostingError, private_redis
from kernelpost_testing.api import DOUBLE_REQUEST, ApiClient
from kernelpost_testing.polling import wait_until
from kernelpost_testing.processes import Command, get_descendants, is_running, make_environment
from kernelpost_testing.service import running_service
from kernelpost_workers.supervision.executor_handle import EXECUTOR_MODULE
from kernelpost_workers.supervision.worker_group import WORKER_GROUP_MODULE

pytestmark = pytest.mark.opencl


def run_failing_command(*arguments, extra_env=(), **settings):
    """Assert that `kernelpost *arguments` exits with status 3 and one line of error output, and return that line."""
    command = [sys.executable, "-m", "kernelpost", *map(str, arguments)]
    process = subprocess.run(
        command, env=make_environment(**settings) | dict(extra_env), capture_output=True, text=True, timeout=60
    )
    assert process.returncode == 3 and len(process.stderr.splitlines()) == 1, process.stderr
    return process.stderr


def test_the_printed_curl_line_works(service):
    banner_lines = service.command.output.splitlines()
    job = json.loads(subprocess.check_output(["sh", "-c", banner_lines[-1] + " --silent --noproxy '*'"]))
    assert job["outputs"]["C"]["data"] == [2.5, 0.5]
    assert any(job["device"]["name"] in line for line in banner_lines)


def test_the_private_redis_is_accessible_only_to_its_user(service):
    assert (service.data_dir / "redis").stat().st_mode & 0o077 == 0


def test_a_data_dir_in_use_is_refused(service):
    assert "give another `--data-dir`" in run_failing_command(
        "serve", "--port", 0, "--workers", 0, "--data-dir", service.data_dir
    )
    ApiClient(service.url).assert_runs_jobs()


def test_a_port_in_use_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "is in use; give another" in run_failing_command(
            "serve", "--port", listener.getsockname()[1], "--data-dir", tmp_path
        )


def test_a_wrong_setting_is_named(tmp_path):
    assert "KERNELPOST_MAX_JOB_BYTES" in run_failing_command(
        "serve", "--port", 0, "--data-dir", tmp_path, max_job_bytes="lots"
    )


def test_an_unreachable_redis_is_reported(tmp_path):
    assert "Redis cannot be reached; start it" in run_failing_command("worker", "--redis", f"unix://{tmp_path}/none")


def test_a_missing_device_is_reported(service):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert "nvidia-smi" in run_failing_command(
        "worker", "--redis", service.redis_url, "--target", "cuda", extra_env=hidden
    )


def test_a_device_that_cannot_be_opened_ends_the_command(service, tmp_path):
    worker = Command(("worker", "--redis", service.redis_url, "--target", "opencl"), tmp_path)
    try:
        while worker.process.poll() is None and not worker.output:
            for pid in worker.find_descendants(EXECUTOR_MODULE):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)
    finally:
        worker.stop()
    assert worker.process.returncode == 3 and "No device could be opened" in worker.log


def test_a_missing_redis_server_is_reported(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(HostingError, match=r"not installed; run `conda install"):
        private_redis.find_redis_server()


@pytest.mark.parametrize("arguments", [["serve"], ["worker", "--redis", "unix:///none"], ["install-cuda"]])
def test_a_client_only_installation_prints_the_install_command(arguments):
    code = "import sys; sys.modules.update(fastapi=None, redis=None); from kernelpost.cli import main; main()"
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert process.returncode == 3 and process.stderr.endswith("run `pip install 'kernelpost[server]'`.\n")


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)
def test_no_child_outlives_the_service(signal_number):
    with running_service() as service:
        children = get_descendants(service.process.pid)
        assert len(children) >= len(["Redis", "workers", "executor"])
        service.process.send_signal(signal_number)
        assert service.process.wait(30) == (-signal_number if signal_number == signal.SIGKILL else 0)
        wait_until(lambda: not any(map(is_running, children)), 10)
        assert "Traceback" not in service.command.log


def test_accepted_jobs_survive_sigkill_of_everything(tmp_path):
    data_dir = tmp_path / ("a directory with a long name, " * 5)
    with running_service(data_dir=data_dir) as service:
        api = ApiClient(service.url)
        finished_job = api.run_to_completion(DOUBLE_REQUEST)
        os.kill(service.command.find_descendants(WORKER_GROUP_MODULE)[0], signal.SIGKILL)
        queued = [api.enqueue_job(DOUBLE_REQUEST | {"inputs": {"A": [number]}}) for number in range(10)]
        for pid in (*get_descendants(service.process.pid), service.process.pid):
            os.kill(pid, signal.SIGKILL)
    with running_service(data_dir=data_dir) as service:
        api = ApiClient(service.url)
        assert api.get_job(finished_job["id"]) == finished_job
        assert [api.get_job(job_id, 60)["outputs"]["B"]["data"] for job_id in queued] == [[2 * n] for n in range(10)]

        for child in ("redis-server", WORKER_GROUP_MODULE):
            os.kill(service.command.find_descendants(child)[0], signal.SIGKILL)
        wait_until(lambda: api.get("/readyz").status_code == 200)
        api.assert_runs_jobs()
