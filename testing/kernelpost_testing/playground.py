"""Drives the playground in Chromium through its visible controls, recording every console error and foreign request."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from typing import Any, Self

from playwright.sync_api import Browser, ConsoleMessage, Locator, Request, Response, expect, sync_playwright

TIMEOUT_MS = 90_000
CHROMIUM_PATH = shutil.which("chromium")
_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def running_browser() -> Iterator[Browser]:
    """Run a headless Chromium for the duration of the `with` block."""
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=_CHROMIUM_FLAGS)
        yield browser
        browser.close()


class PlaygroundPage:
    """The playground of the service at `url`, in a browser context of its own."""

    def __init__(self, browser: Browser, url: str, **context_options: Any) -> None:
        self.url = url
        context_options.setdefault("viewport", {"width": 1360, "height": 860})
        self.context = browser.new_context(**context_options)
        self.context.set_default_timeout(TIMEOUT_MS)
        self.page = page = self.context.new_page()
        self.errors: list[str] = []
        """Console errors, uncaught exceptions, and the URL of each request to another host."""
        page.on("console", self._record_console_error)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("request", self._record_foreign_request)
        self.editor = page.get_by_role("textbox", name="Spec")
        self.status = page.locator("#status .badge")
        self.panel = page.get_by_role("tabpanel")

    def _record_console_error(self, message: ConsoleMessage) -> None:
        if message.type == "error":
            self.errors.append(message.text)

    def _record_foreign_request(self, request: Request) -> None:
        if self.url not in request.url:
            self.errors.append(request.url)

    def open_page(self, fragment: str = "") -> Self:
        """Navigate to the playground with this URL fragment, and wait until it can run a job."""
        self.page.goto(f"{self.url}/{fragment}")
        expect(self.page.locator("#run")).to_be_enabled()
        return self

    def consume_errors(self, pattern: str) -> None:
        """Assert that some recorded errors match `pattern`, and remove them.

        Chromium logs every failed request, including those that the page handles.
        """
        assert any(re.search(pattern, text) for text in self.errors)
        self.errors[:] = [text for text in self.errors if not re.search(pattern, text)]

    def enter_spec(self, spec: str, *, valid: bool = True, **input_values: str) -> None:
        """Replace the spec, assert whether its check passes, and type the text of each input in `input_values`."""

        def is_check_of_spec(response: Response) -> bool:
            return "/check" in response.url and (response.request.post_data_json or {}).get("spec") == spec

        self.editor.focus()
        self.page.keyboard.press("Control+a")
        with self.page.expect_response(is_check_of_spec) as check:
            self.page.keyboard.insert_text(spec)
        assert check.value.ok == valid, check.value.text()
        check.value.finished()
        self.page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
        for name, text in input_values.items():
            self.select_option(f"Source of {name}", "values")
            self.page.get_by_label(f"Values of {name}").fill(text)

    def select_option(self, label: str, value: str) -> None:
        """Select `value` in the menu with this label."""
        self.page.get_by_role("combobox", name=label).select_option(value)

    def get_size_field(self, name: str) -> Locator:
        """Return the text field of the size `name`."""
        return self.page.get_by_role("group", name="Sizes").get_by_label(name, exact=True)

    def run_job(self, expected_status: str = "succeeded") -> None:
        """Click Run, and wait until the job ends with `expected_status`."""
        self.page.locator("#run").click()
        self.wait_for_status(expected_status)

    def wait_for_status(self, expected_status: str) -> None:
        """Wait until the job ends and its outputs are loaded, and assert its status."""
        expect(self.status).to_have_text(re.compile("succeeded|failed|cancelled"))
        assert self.status.inner_text() == expected_status, self.panel.inner_text()
        expect(self.panel.locator(".loading")).to_have_count(0)

    def select_tab(self, name: str) -> None:
        """Click the result tab `name`."""
        self.page.get_by_role("tab", name=name).click()

    def select_radio(self, name: str) -> None:
        """Check the radio button `name` in the visible tab."""
        self.panel.get_by_role("radio", name=name, exact=True).check()

    def get_cell_texts(self) -> list[str]:
        """Return the text of each output element in the visible tab, in order."""
        self.panel.locator("table, .scalar").first.wait_for()
        return [text for text in self.panel.locator("tbody td, .scalar").all_inner_texts() if text]

    def get_shared_text(self, share_format: str) -> str:
        """Return the text that the Share dialog shows for `share_format`."""
        self.page.get_by_role("button", name="Share").click()
        self.page.get_by_role("radio", name=share_format).check()
        text = self.page.get_by_role("textbox", name=share_format).input_value()
        self.page.keyboard.press("Escape")
        return text

    def call_function(self, module: str, function: str, *arguments: object) -> Any:
        """Call an exported function of one of the page's JavaScript modules, and return its result."""
        script = "async ([module, name, args]) => (await import(`/playground/js/${module}.js`))[name](...args)"
        return self.page.evaluate(script, [module, function, list(arguments)])
