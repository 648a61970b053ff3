"""Browser fixtures. A test fails if its page logs an error or sends a request to another host."""

import pytest

pytest.importorskip("playwright")

from kernelpost_testing.playground import CHROMIUM_PATH, PlaygroundPage, running_browser


# Not session-scoped: Playwright occupies this thread's event loop, which the tests of other packages need.
@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM_PATH:
        pytest.skip("no `chromium` on PATH")
    with running_browser() as chromium:
        yield chromium


@pytest.fixture
def create_page(browser):
    """A function that creates a `PlaygroundPage`. After the test, none may have recorded errors."""
    pages = []

    def create_tracked_page(url, **context_options):
        pages.append(PlaygroundPage(browser, url, **context_options))
        return pages[-1]

    yield create_tracked_page
    for page in pages:
        page.context.close()
    assert [text for page in pages for text in page.errors] == []


@pytest.fixture
def app(create_page, service):
    """The playground of the shared service, open on its first example."""
    return create_page(service.url).open_page()
