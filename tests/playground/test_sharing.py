"""Links and snippets: each reproduces the job, and none holds the API key or a value that the form does not show."""

import base64
import json
import subprocess
import sys
import zlib

import numpy as np
import pytest
from playwright.sync_api import expect

from kernelpost_testing.processes import make_environment
from kernelpost_testing.service import running_service

API_KEY = "s3cret-key"
SPECIAL_CHARACTER_SPEC = (
    '''  # it's "$HOME" `x` \\n """ </script><img src=x> é\n  no: float32[n]; K: int64[m]\n  B = no * 2; C = K + 1'''
)


@pytest.fixture(scope="module")
def authenticated_service():
    with running_service(workers=1, api_keys=f"me:{API_KEY}") as service:
        yield service


@pytest.fixture
def authenticated_app(create_page, authenticated_service):
    app = create_page(authenticated_service.url).open_page()
    expect(app.page.get_by_role("alert")).to_contain_text("This service needs an API key")
    app.page.get_by_role("button", name="Enter a key").click()
    app.page.get_by_label("Key", exact=True).fill(API_KEY)
    app.page.keyboard.press("Enter")
    expect(app.page.get_by_role("alert", include_hidden=True)).to_be_empty()
    app.consume_errors("401")
    return app


def _encode_fragment(fields):
    return "#v1=" + base64.urlsafe_b64encode(zlib.compress(json.dumps(fields).encode())).decode().rstrip("=")


def _decode_link(url):
    return json.loads(zlib.decompress(base64.urlsafe_b64decode(url.partition("#v1=")[2] + "==")))


def _assert_link_holds(app, inputs, sizes):
    """Check both the link in the Share dialog and the address bar, which is updated after a delay."""
    link = app.get_shared_text("Link")
    data = _decode_link(link)
    assert (data["inputs"], data["sizes"]) == (inputs, sizes)
    expect(app.page).to_have_url(link)


def test_a_link_holds_only_the_fields_of_the_selected_source(app):
    app.enter_spec("A: float32[n]; B = -A", A="271828")
    app.select_option("Source of A", "fill")
    app.page.get_by_label("fill").fill("3")
    _assert_link_holds(app, {"A": {"kind": "fill", "fill": "3"}}, {})

    app.select_option("Source of A", "uniform")
    app.page.get_by_label("low").fill("-4")
    app.get_size_field("n").fill("5")
    app.select_option("Source of A", "normal")
    _assert_link_holds(app, {"A": {"kind": "normal", "seed": ""}}, {"n": "5"})
    app.select_option("Source of A", "file")
    _assert_link_holds(app, {"A": {"kind": "file"}}, {})

    app.select_option("Source of A", "values")
    _assert_link_holds(app, {"A": {"kind": "values", "values": "271828"}}, {})


def test_a_link_omits_inputs_and_sizes_removed_from_the_spec(app):
    spec = "secret: float32[m]; R: float32[rows]; K: int8[n]; B = sum(secret) + sum(R) + K"
    inputs = {"K": {"kind": "values", "values": "1 2"}}
    app.enter_spec(spec, secret="271828", K="1 2")
    app.get_size_field("rows").fill("77")
    app.enter_spec("K: int8[n]; B = K +  # secret", valid=False)
    expect(app.page.get_by_label("Values of secret")).to_have_count(0)
    _assert_link_holds(app, inputs, {})

    app.enter_spec("K: int8[n]; secret = K + 1")
    _assert_link_holds(app, inputs, {})

    app.enter_spec(spec)
    expect(app.page.get_by_label("Values of secret")).to_have_value("271828")
    app.consume_errors("422")


def test_a_link_waits_for_the_check_of_the_latest_edit(app):
    app.enter_spec("A: float32[n]; B = -A", A="271828")
    app.editor.fill("A: int8[3]; A[i] = int8(i)")
    app.page.locator("#share").dispatch_event("click")
    assert _decode_link(app.page.get_by_role("textbox", name="Link").input_value())["inputs"] == {}


def test_the_inputs_of_a_link_with_an_invalid_spec_are_shown_and_kept(create_page, service):
    inputs = {"A": {"kind": "values", "values": "4 5"}}
    app = create_page(service.url).open_page(_encode_fragment({"spec": "A: int8[n]; B = A +", "inputs": inputs}))
    expect(app.page.get_by_label("Values of A")).to_have_value("4 5")
    _assert_link_holds(app, inputs, {})
    app.consume_errors("422")


def test_the_address_drops_hidden_values_when_the_draft_exceeds_the_size_limit(app):
    app.enter_spec("A: float32[n]; K: int8[m]; B = -A; C = -K", A="271828", K="1")
    expect(app.page).to_have_url(app.get_shared_text("Link"))
    previous_url = app.page.url
    app.page.get_by_label("Values of K").evaluate(
        "(box) => { box.hidden = true; box.value = '1'.padEnd(2 ** 20); box.dispatchEvent(new Event('input')); }"
    )
    app.select_option("Source of A", "normal")
    expect(app.page).not_to_have_url(previous_url)
    assert "271828" not in json.dumps(_decode_link(app.page.url))
    assert _decode_link(app.page.url)["spec"].startswith("A: float32[n]")


def test_a_link_restores_the_draft_in_anrecipient_browser_context(app, create_page, service):
    app.enter_spec("# </textarea><img src=x>\nA: T[n]; R: T[m]; B = A + 1; C = R", A="1, 2.5")
    app.select_option("Dtype T", "bfloat16")
    app.select_option("Precision", "strict")
    app.get_size_field("m").fill("3")
    app.run_job()

    recipient = create_page(service.url).open_page(app.get_shared_text("Link").removeprefix(f"{service.url}/"))
    expect(recipient.editor).to_contain_text("# </textarea><img src=x>")
    expect(recipient.page.get_by_label("Precision").first).to_have_value("strict")
    expect(recipient.status).to_have_text("ready")
    recipient.run_job()
    assert recipient.get_cell_texts() == app.get_cell_texts()
    assert recipient.get_cell_texts()[:2] == ["2", "3.5"]


def test_a_link_and_storage_written_by_release_0_1_open(create_page, service):
    unused_fields = {"values": "", "seed": "", "low": "", "high": "", "fill": "1"}
    options = {"dtype": "int8", "target": "auto", "device": "", "precision": "strict", "f16": "software"}
    options |= {"verify": False, "benchmark": False, "tune": False, "other": '{"timeout_s": 100}'}
    options["spec"] = "A: T[n]; F: T[m]; B = -A; C = -F"
    inputs = {
        "A": unused_fields | {"kind": "values", "values": "4 5"},
        "F": unused_fields | {"kind": "fill", "fill": "7", "values": "271828"},
        "deleted": unused_fields | {"kind": "values", "values": "314159"},
    }
    app = create_page(service.url)
    app.context.add_init_script("localStorage['kernelpost.theme'] = 'dark'; sessionStorage['kernelpost.key'] = 'old'")
    app.open_page(_encode_fragment(options | {"sizes": {"m": "1", "rows": "64"}, "inputs": inputs}))
    expect(app.page.locator("html")).to_have_css("color-scheme", "dark")
    app.run_job()
    assert app.get_cell_texts() == ["-4", "-5", "-7"]
    assert "KERNELPOST_API_KEY" in app.get_shared_text("curl")

    _assert_link_holds(app, {"A": {"kind": "values", "values": "4 5"}, "F": {"kind": "fill", "fill": "7"}}, {"m": "1"})
    assert _decode_link(app.page.url).items() >= options.items()


def test_an_invalid_link_shows_an_error(app):
    for fragment in (
        _encode_fragment({"spec": "B = 1"})[:-6],
        "#v9=AAAA",
        _encode_fragment(None),
        _encode_fragment({"spec": " " * 2**21}),
    ):
        app.page.goto(f"{app.url}/{fragment}")
        expect(app.panel).to_contain_text("this link is truncated")
        app.page.goto(f"{app.url}/#")
        expect(app.status).to_have_text("ready")


@pytest.mark.parametrize("with_file", [False, True])
def test_each_snippet_works_when_pasted_and_holds_no_key(authenticated_app, tmp_path, with_file):
    app = authenticated_app
    app.enter_spec(
        SPECIAL_CHARACTER_SPEC if with_file else "no: float32[n]; K: int64[m]\n\nB = no * 2\nC = K + 1",
        no="1e-7, -inf",
        K=f"{2**62}",
    )
    if with_file:
        file = tmp_path / "it's; a, file.npy"
        np.save(file, np.float32([1e-7, -np.inf]))
        app.select_option("Source of no", "file")
        app.page.locator("[type=file]").set_input_files(file)
    app.run_job()
    assert app.get_cell_texts() == ["2e-7", "-∞", str(2**62 + 1)]

    link, curl, python, case = map(app.get_shared_text, ("Link", "curl", "Python", "CI case"))
    link_json = json.dumps(_decode_link(link))
    assert API_KEY not in link + link_json + curl + python + case

    def run_command(*command):
        env = make_environment(api_key=API_KEY, url=app.url)
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    outputs = json.loads(run_command("bash", "-c", curl))["outputs"]
    assert (outputs["B"]["data"][1], outputs["C"]["data"]) == ("-Infinity", [2**62 + 1])
    assert str(2**62 + 1) in run_command(sys.executable, "-c", python)
    (tmp_path / "case.yaml").write_text(f"{case}expect: {{B: [2e-7, -.inf], C: [{2**62 + 1}]}}\n")
    assert "1 passed" in run_command(sys.executable, "-m", "kernelpost", "test", "case.yaml")


def test_the_page_reports_a_lost_connection_and_recovers(app):
    expect(app.page.locator("#check")).to_contain_text("Returns")
    app.context.set_offline(True)
    app.run_job("failed")
    expect(app.page.get_by_role("alert")).to_contain_text("The service does not answer")
    app.context.set_offline(False)
    expect(app.page.get_by_role("alert", include_hidden=True)).to_be_empty()
    app.page.get_by_role("button", name="Run again").click()
    app.wait_for_status("succeeded")
    app.consume_errors("ERR_INTERNET_DISCONNECTED")
