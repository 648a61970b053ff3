"""The examples in the client's documentation run unmodified."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from kernelpost.suite.baseline import Baseline

DOCS = Path(__file__).parents[2] / "docs"


def read_code_blocks(page, language):
    blocks = re.findall(f"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    return blocks


@pytest.mark.parametrize("page", ["client.md", "te.md"])
def test_python_examples(client, page, capsys, write_file):
    exec("\n".join(read_code_blocks(page, "python")), {})
    if page == "te.md":
        assert read_code_blocks(page, "text")[0] in capsys.readouterr().out


def test_the_documented_error_matches_the_real_one(client):
    with pytest.raises(Exception, match=re.escape(read_code_blocks("client.md", "text")[0].strip())):
        client.check("A: f32[n]\nB = sqroot(A)")


def test_shell_examples(cli, write_file):
    (_, spec, _, file), *commands = map(shlex.split, read_code_blocks("client.md", "sh")[0].splitlines())
    write_file(file, spec)
    for arguments in commands:
        assert cli(*arguments[1 : arguments.index(">") if ">" in arguments else None]).stdout


def test_case_and_baseline_examples(cli, write_file):
    assert "5 passed" in cli("test", write_file("a.yaml", read_code_blocks("ci.md", "yaml")[0])).stdout
    Baseline(write_file("baseline.json", read_code_blocks("ci.md", "json")[0]), must_exist=True)


def test_tutorial(cli, write_file):
    """Save the tutorial's files and run its commands in order. `...` in the documented output matches any text."""
    page = (DOCS / "tutorial.md").read_text()
    blocks = re.findall(r"(?:as `(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert {language for _, language, _ in blocks} == {"python", "console", "yaml", "sh"}
    for file_name, language, text in blocks:
        if file_name:
            write_file(file_name, text)
        elif language == "python":
            exec(text, {})
        elif language == "console":
            command, expected = text.removeprefix("$ ").split("\n", 1)
            actual = cli(*shlex.split(command)[1:], status=int("error[" in expected)).output
            assert doctest.OutputChecker().check_output(expected, actual, doctest.ELLIPSIS), actual
        else:
            # The gate's verdict depends on the machine's load, so make the baseline slower than any real run.
            baseline = Path("kernels/baseline.json")
            baseline.write_text(re.sub(r'"min_ms": [^,]+', '"min_ms": 1000', baseline.read_text()))
            assert "3 passed" in cli(*shlex.split(text)[1:]).stdout
