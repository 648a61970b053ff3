"""The connection to Redis: restarts, timeouts, memory limits, credentials and TLS."""

import asyncio
import shutil
import signal
import subprocess

import pytest

from kernelpost_store import FullError, Store, StoreError, UnavailableError, connection
from kernelpost_testing.processes import find_free_port
from kernelpost_testing.redis_server import running_redis
from tests.support.store import CPU, EMPTY_RESULT, drain_queue, make_submission, register_worker

pytestmark = pytest.mark.anyio


async def test_jobs_and_waiters_survive_a_redis_restart():
    with running_redis(appendonly="yes", appendfsync="always") as redis:
        async with Store(redis.url) as store:
            worker = await register_worker(store, CPU)
            waiting = asyncio.create_task(store.jobs.submit("", make_submission(), wait_s=60))
            lease = await worker.claim_job(wait_s=5)
            queued = await store.jobs.submit("", make_submission())
            redis.kill()
            with pytest.raises(UnavailableError, match="cannot be reached"):
                await store.jobs.submit("", make_submission())
            redis.start()
            await worker.finish_job(lease, EMPTY_RESULT)
            assert (await asyncio.wait_for(waiting, 5)).status == "succeeded"
            assert await drain_queue(worker) == [queued.id]


async def test_a_timeout_is_reported_and_leaves_no_stale_reply(store, worker, redis, monkeypatch):
    first, second = [await store.jobs.submit("", make_submission()) for _ in range(2)]
    redis.process.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="does not answer"):
            patch.setattr(connection, "COMMAND_TIMEOUT_S", 0.1)
            await store.jobs.get("", first.id)
    finally:
        redis.process.send_signal(signal.SIGCONT)
    assert (await store.jobs.get("", second.id)).id == second.id


async def test_a_script_cache_flush_does_not_delay_a_claim(store, worker, redis):
    redis.client.script_flush()
    await store.jobs.submit("", make_submission())
    assert await asyncio.wait_for(worker.claim_job(wait_s=30), 5)


async def test_a_full_redis_rejects_new_jobs_and_finishes_queued_ones():
    with running_redis() as redis:
        async with Store(redis.url) as store:
            worker = await register_worker(store, CPU)
            job = await store.jobs.submit("", make_submission())
            redis.client.config_set("maxmemory", 100_000)
            for call in (store.jobs.submit("", make_submission()), store.tensors.put(b"data")):
                with pytest.raises(FullError, match="out of memory"):
                    await call
            assert (await worker.claim_job(wait_s=1)).job_id == job.id
            assert await drain_queue(worker) == [job.id]
            assert await store.jobs.delete("", job.id)


async def test_an_eviction_policy_is_rejected():
    with running_redis(maxmemory="100mb", maxmemory_policy="allkeys-lru") as redis:
        async with Store(redis.url) as store:
            with pytest.raises(StoreError, match="evict"):
                await store.check_server()


async def test_a_password_is_taken_from_the_url_and_never_shown():
    with running_redis(requirepass="p@ss word") as redis:
        async with Store(f"unix://:p%40ss%20word@{redis.socket}") as store:
            await store.check_server()
        for url in (f"unix://:wrong-secret@{redis.socket}", redis.url):
            async with Store(url) as store:
                with pytest.raises(UnavailableError, match="credentials") as error_info:
                    await store.check_server()
            assert "wrong-secret" not in repr(error_info.value.diagnostics)


@pytest.mark.parametrize("url", ["localhost:6379", "http://localhost", "redis://localhost:port"])
def test_an_invalid_url_is_rejected(url):
    with pytest.raises(UnavailableError, match="URL cannot be read"):
        Store(url)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
async def test_tls_checks_the_servers_certificate(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    port = find_free_port()
    tls = {"tls_port": port, "tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}
    with running_redis(bind="127.0.0.1", requirepass="secret", **tls):
        async with Store(f"rediss://:secret@127.0.0.1:{port}?ssl_ca_certs={certificate}") as store:
            worker = await register_worker(store, CPU)
            waiting = asyncio.create_task(store.jobs.submit("", make_submission(), wait_s=30))
            await worker.finish_job(await worker.claim_job(wait_s=5), EMPTY_RESULT)
            assert (await waiting).status == "succeeded"
        async with Store(f"rediss://:secret@127.0.0.1:{port}") as store:
            with pytest.raises(UnavailableError, match="certificate"):
                await store.check_server()
