"""The result tabs, showing real jobs."""

import re

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from kernelpost_schemas import yaml_text
from kernelpost_service.playground.catalog import EXAMPLES_DIRECTORY


def test_the_first_example_runs_in_one_click(app):
    app.run_job()
    expect(app.panel.get_by_role("region").first).to_be_visible()
    expect(app.page.locator("#status")).to_contain_text("verified")
    expect(app.page.locator(".unchecked")).to_have_count(0)


def test_every_example_runs(app):
    for path in sorted(EXAMPLES_DIRECTORY.glob("*.yaml")):
        case = yaml_text.parse_first_document(path.read_text())
        app.select_option("Examples", path.stem)
        expect(app.page.locator("#example-description")).to_contain_text(
            path.read_text().splitlines()[0].removeprefix("# ")
        )
        app.run_job("failed" if "expect_error" in case else "succeeded")
        if "expect_error" in case:
            expect(app.panel.locator(".error").first).to_contain_text(case["expect_error"])
            app.errors[:] = [text for text in app.errors if "422" not in text]
        else:
            expect(app.panel.locator(".error")).to_have_count(0)
            expect(app.panel.locator(".output .body > *").first).to_be_visible()
        assert not app.errors, path.name


def test_non_finite_values_show_in_every_view_and_warnings_on_their_line(app):
    app.enter_spec("A: float16[n]\nB = A * 1000", A="0.001 nan 100 -inf -0.0")
    app.run_job()
    assert app.get_cell_texts() == ["1", "NaN", "∞", "-∞", "-0"]
    expect(app.panel.locator(".non-finite-count")).to_have_text(["1 NaN", "1 +∞", "1 \u2212∞"])
    expect(app.panel.locator(".warning", has_text="overflow")).to_contain_text("line 2")
    if app.page.locator(".cm-editor").count():
        expect(app.page.locator(".cm-line").nth(1).locator(".cm-lintRange-warning").first).to_be_visible()

    app.select_radio("Line")
    expect(app.panel.locator("svg .marker")).to_have_count(3)
    app.select_radio("Heat map")
    pixels = app.panel.locator("canvas").evaluate("(map) => [...map.getContext('2d').getImageData(0, 0, 4, 1).data]")
    assert len({tuple(colour) for colour in np.reshape(pixels, (4, 4))}) == 4

    with app.page.expect_download() as download:
        app.page.get_by_role("button", name="Download B as npy").click()
    np.testing.assert_array_equal(np.load(download.value.path()), np.float16([1, np.nan, np.inf, -np.inf, 0]))

    app.select_tab("Accuracy")
    expect(app.panel).to_contain_text("matches the reference")
    expect(app.panel.locator(".bars li").first).to_have_text("0 ULP5")


def test_scalars_empty_tensors_and_widened_floats(app):
    app.enter_spec("A: bfloat16[n]; none = A[:0]; B = A / 2; top = max(A) > 2\nreturn none, B, top", A="1 3")
    app.run_job()
    expect(app.panel).to_contain_text("No elements.")
    assert app.get_cell_texts() == ["0.5", "1.5", "true"]


def test_one_nan_among_2_to_the_24_elements_is_counted_and_shown_in_the_table(app):
    app.enter_spec("B: float32[4096, 4096]\nB[i, j] = nan if i == 4000 and j == 77 else i - j")
    app.page.get_by_label("Verify").uncheck()
    app.run_job()
    expect(app.panel.locator(".summary")).to_have_text("min -4095 · max 40951 NaN")
    app.select_radio("Table")
    app.page.get_by_label("From row").fill("4000")
    app.page.get_by_label("From column").fill("76")
    assert app.get_cell_texts()[:3] == ["3924", "NaN", "3922"]
    assert app.page.locator("*").count() < 3000


def test_a_runtime_error_quotes_its_line(app):
    app.enter_spec("A: float32[n]; K: int32[m]\nB[i] = A[K[i]]", A="1 2", K="0 5")
    app.run_job("failed")
    expect(app.panel.locator(".error")).to_contain_text("index-out-of-bounds")
    expect(app.panel.locator(".error pre")).to_have_text("B[i] = A[K[i]]")


def test_a_benchmark_is_plotted_on_the_roofline(app):
    app.enter_spec("A: float32[n]; B = A * A + 1")
    app.run_job()
    app.select_tab("Timing")
    expect(app.panel.locator(".bars li")).to_contain_text(["queue", "compile", "kernel", "download"])
    app.page.get_by_role("button", name="Run a benchmark").click()
    expect(app.panel.get_by_role("img", name=re.compile(r"Roofline: the kernel reaches [\d.]+%"))).to_be_visible()


def test_a_running_job_is_cancelled(app):
    app.enter_spec("B: float32[n]\nB[i] = sum(sin(float32(i + j + k)) for j in range(n) for k in range(n))")
    app.get_size_field("n").fill("20000")
    app.page.keyboard.press("Control+Enter")
    expect(app.status).to_have_text("running")
    app.page.get_by_role("button", name="Cancel").click()
    app.wait_for_status("cancelled")


def test_passes_and_source_update_with_the_draft(app):
    app.enter_spec("A: float16[n]; B = sqrt(A)")
    app.select_tab("Passes")
    app.select_radio("OpenCL")
    app.panel.locator(".pass-list label", has=app.page.locator("del")).last.click()
    expect(app.panel.locator(".listing del").first).to_be_visible()
    expect(app.panel.locator(".listing ins").first).to_be_visible()

    app.select_tab("Code")
    expect(app.panel.locator(".listing")).to_contain_text("sqrt")
    app.enter_spec("A: float16[n]; B = floor(A)")
    expect(app.panel.locator(".listing")).to_contain_text("floor")


def test_cuda_and_ptx_need_no_gpu(app, service):
    request = {"spec": "A: float32; B = -A", "target": "cuda", "arch": "sm_80", "run": False}
    if httpx.post(f"{service.url}/v1/jobs", json=request).status_code == 503:
        pytest.skip("no worker has NVRTC")
    app.select_tab("Code")
    app.select_radio("CUDA")
    expect(app.panel.locator(".token-keyword", has_text="__global__").first).to_be_visible()
    app.select_radio("PTX")
    app.select_option("Architecture", "sm_80")
    expect(app.panel.locator(".listing")).to_contain_text(".target sm_80")


def test_a_comparison_measures_each_dtype_against_the_widest(app):
    app.enter_spec("A: T[n]; B = A / 3", A="1")
    app.select_tab("Compare")
    app.page.get_by_role("button", name="Compare 3 variants").click()
    expect(app.panel.locator("tbody th")).to_have_text(["float16", "bfloat16", "float32"])
    # A third lies 2^-12, 2^-9 and 2^-25 of itself from the nearest value of these types.
    expect(app.panel.locator("tbody td:last-child")).to_have_text(["2.4e-4", "0.002", "3e-8"])
    expect(app.panel.locator("svg .point")).to_have_count(3)
    expect(app.panel.locator("svg")).to_contain_text("0 ms")
