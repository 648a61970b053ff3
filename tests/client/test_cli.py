"""`kernelpost run`, `check` and `devices` against a real service."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import typer
from numpy.testing import assert_array_equal

from kernelpost import transport
from kernelpost.cli import app
from tests.support.tensors import read_tensors


@pytest.fixture
def spec_file(write_file):
    return write_file("add.kp", "\ufeffA: T[n]\r\nB: T[n]\r\nC = A + B\r\nD = A * B\r\n")


def test_run_prints_values_and_timings_without_escape_codes(cli, spec_file):
    stdout = cli("run", spec_file, "--dtype", "f16", "-i", "A=[1, 2.5]", "-i", "B={fill: 1e-0}", "--verify").stdout
    assert "C: float16[2] = [2. , 3.5]" in stdout
    assert "kernel" in stdout and "max ULP" in stdout
    assert "\x1b" not in stdout


def test_terminal_output_is_colored(cli, spec_file):
    assert (
        "\x1b[" in cli("run", spec_file, status=1, env={"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": None}).stderr
    )


def test_input_and_output_files(cli, spec_file, write_file):
    a = np.arange(30_000, dtype=np.float32)
    np.save("a.npy", a)
    safetensors.numpy.save_file({"B": -a, "unused": a}, "b.safetensors")
    outputs = ["-o", "C=out/c.npy", "-o", "all.safetensors", "-o", "D=d.json"]
    cli("run", spec_file, "--dtype", "f32", "-i", "A=a.npy", "-i", "B=b.safetensors", *outputs)
    assert_array_equal(np.load("out/c.npy"), a * 0, strict=True)
    assert_array_equal(safetensors.numpy.load_file("all.safetensors")["D"], -a * a)
    assert_array_equal(json.loads(Path("d.json").read_text()), -a * a)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_narrow_floats_and_non_finite_values_in_files(cli, spec_file, write_file, dtype):
    inputs = write_file("in.json", '\ufeff{"A": [1, "Infinity"], "B": [2, NaN]}')
    cli("run", spec_file, "--dtype", dtype, "-i", inputs, "-o", "out.json", "-o", "C=c.npy", "-o", "D=d.safetensors")
    assert json.loads(Path("out.json").read_text()) == {"C": [3, "NaN"], "D": [2, "NaN"]}
    assert_array_equal(np.load("c.npy"), np.float32([3, np.nan]), strict=True)
    assert read_tensors(Path("d.safetensors").read_bytes())["D"].dtype == getattr(ml_dtypes, dtype)


def test_an_output_downloaded_as_json_is_an_input(cli, write_file):
    downloaded = write_file("b.json", '{"dtype": "float16", "shape": [2], "data": [2.5, "NaN"]}')
    cli("run", "-", "-i", f"A={downloaded}", "-o", "B=out.json", input="A: f32[n]; B = A * 2")
    assert json.loads(Path("out.json").read_text()) == [5, "NaN"]


def test_generated_inputs_json_and_options_from_the_environment(cli):
    spec = "A: T[n]; K: int8[n]; M: bool[n]; C = where(M, A, K)"
    environment = {"KERNELPOST_DTYPE": "f32", "KERNELPOST_SIZE": "n=7", "KERNELPOST_JSON": "1"}
    job = json.loads(cli("run", "-", "--random", "-i", "A=uniform", input=spec, env=environment).stdout)
    assert (job["status"], job["outputs"]["C"]["shape"]) == ("succeeded", [7])


def test_every_option_has_an_environment_variable(cli):
    for name, command in typer.main.get_command(app).commands.items():
        help_text = "".join(cli(name, "--help").stdout.split())
        for flag in (flag for option in command.params for flag in option.opts if flag.startswith("--")):
            assert "KERNELPOST_" + flag[2:].upper().replace("-", "_") in help_text


def test_options_select_a_matrix_combination(cli, write_file):
    case = write_file("a.yaml", 'spec: "A: T[n]; B = A"\ninputs: {A: [1]}\nmatrix: {dtype: [float16, float32]}')
    result = cli("run", case, "--dtype", "f32")
    assert "B: float32[1] = [1.]" in result.stdout
    assert "a.yaml[dtype=float32] is one of 2" in result.stderr


def test_show_prints_only_the_artifact(cli, spec_file):
    arguments = ["run", spec_file, "--dtype", "f32", "--compile-only", "--target", "opencl", "--show"]
    source = cli(*arguments, "source").stdout
    assert "kernel " in source and "succeeded" not in source
    first_stage = cli(*arguments, "stages").stdout.splitlines()[0].removeprefix("# ")
    assert cli(*arguments, first_stage).stdout.strip()
    assert first_stage in cli(*arguments, "nothing", status=2).stderr
    assert "--target cuda" in cli(*arguments, "ptx", status=2).stderr


def test_check_lists_tensors_or_locates_the_error(cli, spec_file, write_file):
    assert cli("check", spec_file, "--dtype", "f16").stdout.splitlines()[3].split() == ["C", "output", "float16[n]"]
    result = cli("check", write_file("bad.kp", "A: f32[n]\nB = sqroot(A)"), "--json", status=1)
    assert "--> bad.kp:2:5\n    | B = sqroot(A)\n    |     ^^^^^^" in result.stderr
    assert json.loads(result.stdout)["diagnostics"][0]["code"] == "unknown-name"


def test_devices_lists_the_live_devices(cli, client):
    name = client.devices()[0].name
    assert name in cli("devices").stdout
    assert json.loads(cli("devices", "--json").stdout)["devices"][0]["name"] == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-i", "A=none.npy"], "none.npy: No such file"),
        (["-i", "A=text.npy"], "text.npy: this file is neither"),
        (["-i", "A=twice.json"], "`A` is given twice"),
        (["-i", "bare.json"], "write NAME=bare.json"),
        (["-i", "A=1,2"], "values such as [1,2]"),
        (["-i", "A=1", "-i", "A=2"], "`A` is given twice"),
        (["-s", "n=1.5"], "whole number"),
        (["-o", "out.npy"], "holds one tensor"),
        (["-o", "E=out.npy"], "no output `E`"),
        (["-o", "C=out.csv"], "not `out.csv`"),
        (["-o", "C=out.npy", "-o", "D=out.npy"], "one file twice"),
    ],
)
def test_usage_errors_exit_with_status_2(cli, spec_file, write_file, arguments, message):
    write_file("text.npy", "1 2 3")
    write_file("bare.json", "[1]")
    write_file("twice.json", '{"A": [1], "A": [2]}')
    assert message in cli("run", spec_file, *arguments, status=2).stderr


def test_an_unreachable_service_exits_with_status_3(cli, spec_file, unreachable_url, monkeypatch):
    monkeypatch.setattr(transport, "sleep", lambda _: None)
    for arguments in (["run", spec_file], ["check", spec_file], ["devices"]):
        assert "kernelpost serve" in cli(*arguments, "--url", unreachable_url, status=3).stderr
