"""Fixtures for the client's tests, which run against a real service."""

import os
import socket

import pytest
from typer.testing import CliRunner

import kernelpost
from kernelpost.cli import app


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    """Remove the developer's and the CI system's settings from the environment of the commands under test."""
    for name in list(os.environ):
        if name.startswith(("KERNELPOST_", "GITHUB_")) or name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
            monkeypatch.delenv(name)


@pytest.fixture
def client(service, monkeypatch):
    monkeypatch.setenv("KERNELPOST_URL", service.url)
    with kernelpost.Client() as connection:
        yield connection


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Change to a temporary directory, and return a function that writes a file there and returns its relative path."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path.relative_to(tmp_path)

    return write


@pytest.fixture
def cli(client):
    """Return a function that runs the command line against the service and asserts its exit status."""

    def invoke(*arguments, status=0, **options):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def unreachable_url():
    """A URL whose port this process has bound, but does not listen on."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
