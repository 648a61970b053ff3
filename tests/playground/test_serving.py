"""The playground's routes, security headers and packaging."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from kernelpost_compiler.ir.ops import FUNCTIONS
from kernelpost_service.playground.catalog import EXAMPLES_DIRECTORY

REPOSITORY_ROOT = Path(__file__).parents[2]
PLAYGROUND_PATH_IN_WHEEL = "kernelpost_service/playground"


def test_the_policy_allows_only_this_host_and_a_fresh_nonce(service):
    first, second = (httpx.get(service.url).headers["Content-Security-Policy"] for _ in range(2))
    assert first != second
    assert first.startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in first


def test_files_are_revalidated_and_only_static_ones_are_served(service):
    script = httpx.get(f"{service.url}/playground/js/main.js")
    assert script.headers["Content-Type"].startswith("text/javascript")
    assert httpx.get(script.url, headers={"If-None-Match": script.headers["ETag"]}).status_code == 304
    for path in ("routes.py", "%2e%2e/routes.py", "js", "js/%00"):
        assert httpx.get(f"{service.url}/playground/{path}").status_code == 404


def test_the_catalog_has_every_example_and_function(service):
    catalog = httpx.get(f"{service.url}/playground/catalog.json").json()
    assert [example["name"] for example in catalog["examples"]] == sorted(
        path.stem for path in EXAMPLES_DIRECTORY.glob("*.yaml")
    )
    assert {*FUNCTIONS, "softmax", "argmax"} <= set(catalog["functions"])


@pytest.mark.parametrize("bundled_before", [False, True])
def test_a_wheel_builds_without_the_npm_registry(tmp_path, bundled_before):
    ignore_patterns = shutil.ignore_patterns("node_modules", "__pycache__", "vendor")
    for directory in ("service", "examples"):
        shutil.copytree(REPOSITORY_ROOT / directory, tmp_path / directory, ignore=ignore_patterns)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    if bundled_before:
        build_hook = runpy.run_path(REPOSITORY_ROOT / "service/npm/hatch_build.py")
        bundle_path = tmp_path / build_hook["BUNDLE_PATH"]
        bundle_path.parent.mkdir()
        bundle_path.write_bytes(build_hook["compute_hash_line"](tmp_path))

    offline_environment = os.environ | {"npm_config_offline": "true", "npm_config_cache": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    process = subprocess.run(command, cwd=tmp_path, env=offline_environment, capture_output=True, text=True, check=True)

    names = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    example_paths = {f"{PLAYGROUND_PATH_IN_WHEEL}/examples/{path.name}" for path in EXAMPLES_DIRECTORY.glob("*.yaml")}
    assert example_paths < set(names)
    assert f"{PLAYGROUND_PATH_IN_WHEEL}/index.html" in names
    assert (f"{PLAYGROUND_PATH_IN_WHEEL}/static/vendor/codemirror.js" in names) == bundled_before
    assert ("plain text area" in process.stderr) != bundled_before
