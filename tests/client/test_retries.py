"""The client's retries, against the real service behind a proxy that injects faults."""

import json
import socket
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import urllib3

import kernelpost
from kernelpost import transport

DOUBLE = "A: float32[n]; B = A * 2"
BUSY_PROBLEM = {"title": "Busy", "status": 429, "detail": "busy", "code": "limit-exceeded"}
BUSY_PROBLEM["diagnostics"] = [{"severity": "error", "code": "limit-exceeded", "message": "busy"}]


class FaultInjectingProxy(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.faults.pop(0) if self.server.faults else None
        self.server.request_paths.append(self.path)
        if isinstance(fault, tuple):
            return self.send_canned_response(*fault)
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        response = urllib3.request(
            self.command, self.server.upstream + self.path, body=body, headers=headers, timeout=60
        )
        if self.command == "POST":
            self.server.job_ids.append(response.json()["id"])
        if fault != "drop":
            self.send_canned_response(response.status, {}, response.data, truncate=fault == "truncate")
        return None

    do_GET = do_POST = handle_request

    def send_canned_response(self, status, headers, body, truncate=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if truncate else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(service):
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingProxy) as server:
        server.upstream, server.url = service.url, f"http://127.0.0.1:{server.server_port}"
        server.faults, server.request_paths, server.job_ids = [], [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def retry_delays(monkeypatch):
    delays = []
    monkeypatch.setattr(transport, "sleep", delays.append)
    return delays


@pytest.mark.parametrize("length", [3, 50_000], ids=["json", "multipart"])
def test_a_lost_response_creates_no_second_job(proxy, length):
    proxy.faults += ["drop", "truncate", (502, {}, b"<html>"), (408, {}, b"")]
    result = kernelpost.Client(proxy.url).run(DOUBLE, {"A": np.ones(length, np.float32)})
    assert proxy.job_ids == [result.id] * 3
    assert result.outputs["B"].sum() == 2 * length


def test_an_interrupted_download_is_retried(proxy):
    a = np.arange(300_000, dtype=np.float32)
    result = kernelpost.Client(proxy.url).run(DOUBLE, {"A": a}, download=False)
    proxy.faults += ["truncate", (200, {}, b"a whole answer, but too short")]
    np.testing.assert_array_equal(result.outputs["B"], a * 2)
    assert not proxy.faults


def test_retry_after_is_honored_until_the_timeout(proxy, retry_delays):
    busy = (429, {"Retry-After": 7}, json.dumps(BUSY_PROBLEM).encode())
    proxy.faults += [busy] * 6
    assert kernelpost.Client(proxy.url, retries=0).devices()
    assert retry_delays == [7] * 6
    proxy.faults += [busy] * 6
    with pytest.raises(kernelpost.UnavailableError, match="busy"):
        kernelpost.Client(proxy.url, patience_s=15).devices()
    assert retry_delays == [7] * 8


def test_a_large_tensor_is_sent_in_bounded_chunks(client, monkeypatch):
    lengths, send = [], HTTPConnection.send
    monkeypatch.setattr(HTTPConnection, "send", lambda self, data: lengths.append(len(data)) or send(self, data))
    client.upload(np.ones(1 << 20, np.float32))
    assert sum(lengths) > 4 << 20 and max(lengths) <= 256 << 10


def test_the_proxy_variable_applies_except_to_loopback(proxy, service, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    assert kernelpost.Client(service.url).devices() and not proxy.request_paths
    proxy.faults.append((200, {}, b'{"devices": [], "compiles_cuda": false}'))
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.2", 0))
        url = f"http://127.0.0.2:{bound_socket.getsockname()[1]}/prefix"
        assert kernelpost.Client(url).devices() == []
    assert proxy.request_paths == [f"{url}/v1/devices"]


def test_a_rejected_request_is_not_retried(proxy):
    with pytest.raises(kernelpost.RequestError):
        kernelpost.Client(proxy.url).job("no/such?job")
    assert proxy.request_paths == ["/v1/jobs/no%2Fsuch%3Fjob"]


@pytest.mark.parametrize(
    "canned_response", [(200, {}, b"<html>"), (404, {}, b"{}"), (307, {"Location": "/elsewhere"}, b"")]
)
def test_a_foreign_server_is_reported_and_no_redirect_is_followed(proxy, canned_response):
    proxy.faults.append(canned_response)
    with pytest.raises(kernelpost.UnavailableError, match="as a Kernelpost service"):
        kernelpost.Client(proxy.url).devices()
    assert proxy.request_paths == ["/v1/devices"]


def test_an_unreachable_service_fails_after_increasing_delays(unreachable_url, retry_delays):
    with pytest.raises(kernelpost.UnavailableError, match=f"{unreachable_url} .Connection refused.*kernelpost serve"):
        kernelpost.Client(unreachable_url, retries=3).devices()
    assert len(retry_delays) == 3 and retry_delays == sorted(retry_delays)
