"""The editor and the form: diagnostics, completion, inputs, sizes and layout."""

import numpy as np
import pytest
from playwright.sync_api import expect

from kernelpost_service.playground.routes import EDITOR_BUNDLE

requires_editor = pytest.mark.skipif(not EDITOR_BUNDLE.exists(), reason="the editor was not bundled")
# The tensor name is outside the Basic Multilingual Plane: one column for the service, two UTF-16 code units.
MISSPELLED_SPEC = "𠀀: float32[n]\n\nB[i] = 𠀀[i] + sqr(𠀀[i])"


@requires_editor
def test_an_error_is_underlined_while_typing_and_links_to_its_line(app):
    app.enter_spec(MISSPELLED_SPEC, valid=False)
    expect(app.page.locator(".cm-lintRange-error")).to_have_text("sqr")
    expect(app.page.locator("#check")).to_contain_text("did you mean sqrt?")
    app.page.get_by_role("button", name="line 3").click()
    app.page.keyboard.insert_text("sqrt")
    expect(app.page.locator("#check")).to_have_text("ReturnsBfloat32[n]")
    expect(app.page.locator(".cm-lintRange-error")).to_have_count(0)
    app.consume_errors("422")


@requires_editor
def test_names_are_completed_and_highlighted(app):
    app.enter_spec("logits: bfloat16[n]\nB = logits")
    app.page.keyboard.type(" + log_so")
    expect(app.page.get_by_role("option", name="log_softmax")).to_have_attribute("aria-selected", "true")
    app.page.wait_for_timeout(100)  # the list ignores Enter for its first 75 ms
    app.page.keyboard.press("Enter")
    app.page.keyboard.type("(logi")
    app.page.get_by_role("option", name="logits", exact=True).click()
    expect(app.editor).to_contain_text("B = logits + log_softmax(logits)")
    expect(app.editor.locator(".token-type")).to_have_text("bfloat16")
    expect(app.editor.locator(".token-call")).to_have_text("log_softmax")
    app.errors[:] = [text for text in app.errors if "422" not in text]  # a check may have run on an incomplete name


@requires_editor
def test_replacing_a_selection_does_not_violate_the_content_security_policy(app):
    for typed, expected in (("x", "x"), ("(", "(# noteB = sqr(A))")):
        app.enter_spec("# note\nB = sqr(A)", valid=False)
        app.page.keyboard.press("Control+a")
        app.page.keyboard.type(typed)
        expect(app.editor).to_have_text(expected)
        expect(app.page.locator("#check")).to_contain_text("error")
        app.enter_spec("A: int8[n]; B = -A")
    app.consume_errors("422")


def test_the_editor_falls_back_to_a_text_area_without_the_bundle(create_page, service):
    app = create_page(service.url)
    app.page.route("**/catalog.json", lambda route: route.fulfill(json=route.fetch().json() | {"has_editor": False}))
    app.open_page().enter_spec(MISSPELLED_SPEC, valid=False)
    app.page.get_by_role("button", name="line 3").click()
    app.page.keyboard.insert_text("abs")
    expect(app.editor).to_have_value(MISSPELLED_SPEC.replace("sqr", "abs"))
    app.page.keyboard.press("Control+Enter")
    app.wait_for_status("succeeded")
    app.consume_errors("422")


def test_a_new_spec_runs_with_default_inputs(app):
    app.enter_spec(
        "constructor: float32[m, k]; K: int32[n]; on: bool[n]; s: float32\n__proto__ = constructor[K].T * s * on"
    )
    app.run_job()
    expect(app.panel.get_by_role("heading")).to_have_text("__proto__float32[64, 64]")


def test_an_undeclared_size_is_read_from_the_other_fields(app):
    app.page.get_by_text("Other fields").click()
    app.page.get_by_label("Other fields").fill('{"sizes": {"shift": 10}}')
    app.enter_spec("B: int64[n]; B[i] = i + shift")
    app.get_size_field("n").fill("2")
    app.run_job()
    assert app.get_cell_texts() == ["10", "11"]


def test_typed_values_determine_the_sizes_and_stay_exact(app):
    app.enter_spec("A: int64[n]; B = A - 1", A="9223372036854775807, -3")
    expect(app.get_size_field("n")).to_be_disabled()
    app.run_job()
    assert app.get_cell_texts() == ["9223372036854775806", "-4"]
    expect(app.panel.locator(".summary")).to_have_text("min -4 · max 9.2234e18")

    app.page.get_by_label("Values of A").first.fill("1, two")
    app.run_job("failed")
    expect(app.panel).to_contain_text("input A: row 1, column 2: two is not a number")


def test_pasted_values_show_their_shape_or_the_invalid_cell(app):
    app.enter_spec("A: float32[m, n]; B = -A", A="array([[1., 2.],\n       [3., 4.],\n       [5., 6.]], dtype=float32)")
    row = app.page.get_by_role("group", name="Input A")
    expect(row).to_contain_text("Read as a 3 \u00d7 2 array")

    row.get_by_role("textbox").fill("1\t2\t\n\t3\t4\n5\t6\t")
    expect(row).to_contain_text("row 1, column 3: a value is missing")
    app.run_job("failed")
    expect(app.panel).to_contain_text("input A: row 1, column 3: a value is missing")


def test_the_user_chooses_the_interpretation_of_an_ambiguous_comma(app):
    app.enter_spec("A: float32[m, n]; B = -A", A="1,5\n2,5")
    app.run_job("failed")
    row = app.page.get_by_role("group", name="Input A")
    expect(row.get_by_role("button")).to_have_text(["Read as separate values", "Read as decimal commas"])
    row.get_by_role("button", name="Read as decimal commas").click()
    expect(row).to_contain_text("Read as a 2 \u00d7 1 array")
    app.run_job()
    assert app.get_cell_texts() == ["-1.5", "-2.5"]


def test_a_dropped_file_is_an_input(app, tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray([[1, 2, 3], [4, 5, 6]], ">f4"))
    app.enter_spec("job: float16[m, n]; B = job / 4")
    data_transfer = app.page.evaluate_handle(
        """(bytes) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "<b>.npy"));
            return transfer;
        }""",
        list((tmp_path / "a.npy").read_bytes()),
    )
    row = app.page.get_by_role("group", name="Input job")
    row.dispatch_event("drop", {"dataTransfer": data_transfer})
    expect(row).to_contain_text("<b>.npy")
    app.run_job()
    assert app.get_cell_texts() == ["0.25", "0.5", "0.75", "1", "1.25", "1.5"]


def test_the_draft_is_restored_after_a_reload_and_after_opening_an_example(app):
    app.enter_spec("mine: int8[3]; B = -mine")
    app.page.wait_for_url("**/#v1=*")
    app.page.reload()
    expect(app.editor).to_contain_text("mine")
    app.page.get_by_label("Examples").select_option(index=2)
    expect(app.editor).not_to_contain_text("mine")
    app.page.go_back()
    expect(app.editor).to_contain_text("mine")


def test_the_page_fits_a_narrow_viewport_and_arrow_keys_switch_tabs(create_page, service):
    app = create_page(service.url, viewport={"width": 360, "height": 720}, color_scheme="dark").open_page()
    app.run_job()
    expect(app.status).to_be_in_viewport()
    app.page.get_by_role("tab", name="Values").focus()
    for name in ("Timing", "Accuracy", "Passes", "Code", "Compare", "Values"):
        app.page.keyboard.press("ArrowRight")
        expect(app.panel).to_have_accessible_name(name)
        expect(app.panel.locator(".loading")).to_have_count(0)
        assert app.page.evaluate("document.documentElement.scrollWidth") == 360
        assert app.panel.evaluate("(panel) => panel.scrollWidth") == 360

    app.page.get_by_role("button", name="Dark theme", pressed=True).click()
    app.page.reload()
    expect(app.page.locator("html")).to_have_css("color-scheme", "light")
