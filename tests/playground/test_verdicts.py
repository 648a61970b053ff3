"""Every view that shows a verdict also shows the unchecked elements and the tolerance.

Most tests overwrite the verification fields of a real job, so that the expected text does not depend on the bounds that
the reference evaluator derives.
"""

import re

import pytest
from playwright.sync_api import expect


def _override_verification(app, error=None, **fields):
    """Set `fields` in the verification of output B in each job response, and fail the job with `error` if given."""

    def handle_request(route):
        response = route.fetch()
        job = response.json()
        if job.get("verification"):
            job["verification"]["outputs"]["B"] |= fields
            if error:
                job |= {"status": "failed", "diagnostics": [{"severity": "error", "code": error, "message": error}]}
        route.fulfill(response=response, json=job)

    pattern = re.compile(r"/v1/jobs(/[^/]+)?$")
    app.page.route(
        pattern, lambda route: route.fallback() if route.request.method == "DELETE" else handle_request(route)
    )


def _compare_two_dtypes(app):
    app.select_tab("Compare")
    app.panel.get_by_label("bfloat16").uncheck()
    app.page.get_by_role("button", name="Compare 2 variants").click()
    expect(app.panel.locator("tbody tr")).to_have_count(2)


@pytest.fixture
def app(app):
    app.enter_spec("A: T[n]; B = A / 3", A="1 2 3 4")
    return app


def test_a_partly_checked_output_shows_its_count_and_tolerance(app):
    _override_verification(app, unbounded=2, max_tolerance=0.25)
    app.run_job()
    expect(app.page.locator("#status")).to_contain_text("partly verified, tolerance 0.25")
    expect(app.page.locator("#status")).to_contain_text("2 of 4 unchecked")

    app.select_tab("Accuracy")
    expect(app.panel.locator(".badge")).to_have_text("matches the reference where checked")
    expect(app.panel.locator("dl > div")).to_contain_text(["Max tolerance0.25", "Unchecked2 of 4"])

    _compare_two_dtypes(app)
    expect(app.panel.locator("tbody .unchecked")).to_have_text(["2 of 4 unchecked"] * 2)
    expect(app.panel.locator("thead th").nth(4)).to_have_text("Max tolerance")
    expect(app.panel.locator("tbody td:nth-child(5)")).to_have_text(["0.25"] * 2)


def test_an_unverifiable_output_is_never_shown_as_a_match(app):
    _override_verification(app, error="unverifiable", unbounded=3, max_tolerance=None)
    app.run_job("failed")
    expect(app.page.locator("#status")).to_contain_text("3 of 4 unchecked")
    expect(app.page.locator("#status")).not_to_contain_text("verified")

    app.select_tab("Accuracy")
    expect(app.panel.locator(".badge")).to_have_text("too few elements were checked")
    expect(app.panel).not_to_contain_text("Max tolerance")

    _compare_two_dtypes(app)
    expect(app.panel.locator("tbody .unchecked")).to_have_text(["3 of 4 unchecked"] * 2)


def test_the_verdicts_of_the_real_reference_evaluator_are_shown(app):
    # For a tiny A, the divisor may be zero within the accuracy of `exp`, so any result is allowed.
    app.enter_spec("A: float32[n]; B = 1 / (exp(A) - 1)", A="1e-9 1 2")
    app.run_job()
    expect(app.page.locator("#status")).to_contain_text(re.compile(r"partly verified, tolerance \d.*1 of 3 unchecked"))

    app.page.get_by_role("textbox", name="Values of A").fill("1e-9 1e-9 2")
    app.run_job("failed")
    expect(app.page.locator("#status")).to_contain_text("2 of 3 unchecked")
    expect(app.panel.locator(".error")).to_contain_text("unverifiable")
