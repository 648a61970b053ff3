"""Timeouts, cancellation, and recovery when an executor or a worker is killed."""

import io
import json
import os
import signal

import numpy as np
import pytest
import redis

from kernelpost_testing.api import DOUBLE_REQUEST, ENDLESS_REQUEST, ApiClient, get_first_error
from kernelpost_testing.polling import wait_until
from kernelpost_testing.processes import is_running
from kernelpost_testing.service import running_service, running_worker
from kernelpost_workers.supervision.executor_handle import EXECUTOR_MODULE

pytestmark = pytest.mark.opencl


@pytest.fixture(scope="module")
def service():
    with running_service(workers=0) as service:
        yield service


@pytest.fixture(scope="module")
def api(service):
    return ApiClient(service.url)


def running_single_worker(service):
    """Run one worker for one OpenCL device, however many the machine has."""
    return running_worker(service.redis_url, target="opencl", max_devices=1)


def get_executor_pid(worker):
    return wait_until(lambda: worker.find_descendants(EXECUTOR_MODULE))[0]


class TestOneWorker:
    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls, service):
        with running_single_worker(service) as worker:
            yield worker

    def test_a_kernel_that_never_ends_times_out(self, api, worker):
        api.run_to_completion(ENDLESS_REQUEST | {"inputs": {"N": [1]}})
        executor = get_executor_pid(worker)
        job = api.run_to_completion(ENDLESS_REQUEST | {"timeout_s": 1})
        assert (get_first_error(job)["code"], job["attempts"]) == ("timeout", 1)
        assert "1 s, in its `run` phase" in get_first_error(job)["message"]
        assert not is_running(executor)
        api.assert_runs_jobs()

    def test_cancelling_stops_a_running_kernel(self, api, worker):
        job_id, executor = api.start_endless_job(), get_executor_pid(worker)
        assert api.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "cancelled"
        wait_until(lambda: not is_running(executor), 10)
        api.assert_runs_jobs()

    def test_a_job_whose_executor_always_dies_is_lost_and_the_next_is_served(self, api, worker):
        job_id = api.enqueue_job(ENDLESS_REQUEST)
        for attempt in (1, 2, 3):
            api.wait_until_in_kernel(job_id, attempt)
            os.kill(get_executor_pid(worker), signal.SIGKILL)
        error = get_first_error(api.get_job(job_id, 60))
        assert error["code"] == "worker-lost" and "SIGKILL" in error["message"]
        api.assert_runs_jobs()

    def test_an_executor_that_died_while_idle_does_not_count_as_an_attempt(self, api, worker):
        api.assert_runs_jobs()
        os.kill(executor := get_executor_pid(worker), signal.SIGKILL)
        wait_until(lambda: not is_running(executor))
        job = api.run_to_completion(DOUBLE_REQUEST)
        assert (job["status"], job["attempts"]) == ("succeeded", 1)

    def test_tensors_of_many_chunks_are_transferred_unchanged(self, api, worker):
        values, file = np.random.default_rng(0).standard_normal((1000, 701)).astype(">f4"), io.BytesIO()
        np.save(file, np.asfortranarray(values))
        parts = {"job": (None, json.dumps({"spec": "A: float32[r, c]; B = -A"})), "A": ("a.npy", file.getvalue())}
        job = api.post("/v1/jobs", files=parts, headers={"Prefer": "wait=120"}).json()
        assert np.array_equal(np.load(io.BytesIO(api.get(job["outputs"]["B"]["url"]).content)), -values)

    def test_a_stored_tuning_applies_to_later_jobs(self, api, worker, service):
        request = {"spec": "A: float32[n]; B = A + 1", "inputs": {"A": {"fill": 1}}, "sizes": {"n": 1 << 16}}
        assert api.run_to_completion(request | {"tune": True})["tuning"]["candidates"] > 1
        database = redis.Redis.from_url(service.redis_url)
        (key,) = database.keys("kernelpost:tuning:*")
        api.run_to_completion(request)
        assert api.run_to_completion(request)["cached"]

        # The tuner's result depends on timing, so store parameters for which no plan can be cached yet.
        database.set(key, json.dumps({"format": 1, "knobs": {"another": 1}}))
        database.hincrby("kernelpost:totals", "tunings")
        assert api.run_to_completion(request)["timings"]["lower_ms"] > 0

    def test_the_log_names_each_job(self, api, worker):
        job_id = api.run_to_completion(DOUBLE_REQUEST)["id"]
        lines = wait_until(lambda: [json.loads(line) for line in worker.log.splitlines() if job_id in line])
        assert [(line["job"], line["message"]) for line in lines] == [(job_id, "job succeeded")]

    def test_sigterm_lets_the_job_end_and_claims_no_other(self, api, worker):
        running, waiting = api.start_endless_job(timeout_s=3), api.enqueue_job(DOUBLE_REQUEST)
        for pid in (worker.process.pid, get_executor_pid(worker)):
            os.kill(pid, signal.SIGTERM)
        assert worker.process.wait(30) == 0
        assert get_first_error(api.get_job(running))["code"] == "timeout"
        assert api.get_job(waiting)["status"] == "queued"
        assert api.get("/v1/devices").json()["devices"] == []


def test_a_killed_workers_job_is_retried_and_a_second_signal_requeues_it(api, service):
    with running_single_worker(service) as first:
        job_id, executor = api.start_endless_job(), get_executor_pid(first)
        first.process.kill()
        wait_until(lambda: not is_running(executor), 10)
    with running_single_worker(service) as second:
        api.wait_until_in_kernel(job_id, attempt=2)
        second.process.terminate()
        wait_until(lambda: "signal again" in second.log)
        second.process.terminate()
        assert second.process.wait(30) == 0
    job = api.get_job(job_id)
    assert (job["status"], job["attempts"]) == ("queued", 1)
