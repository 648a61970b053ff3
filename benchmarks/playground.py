"""Measures how long the playground takes to render a large output, and the longest time that it blocks its main thread.

python -m benchmarks.playground [--side 4096] [--url URL]
"""

import argparse
import contextlib
import time

from kernelpost_testing.playground import PlaygroundPage, running_browser
from kernelpost_testing.service import running_service

# The largest gap between the ticks of a 1 ms timer is the longest time that the main thread was blocked.
PAUSE_MONITOR_SCRIPT = """() => {
    clearInterval(window.pauseTimer);
    window.maxPauseMs = 0;
    let lastTickMs = performance.now();
    window.pauseTimer = setInterval(() => {
        window.maxPauseMs = Math.max(window.maxPauseMs, performance.now() - lastTickMs);
        lastTickMs = performance.now();
    }, 1);
}"""


def measure_rendering(app: PlaygroundPage, dtype: str, side: int) -> tuple[float, float]:
    """Return the seconds from the job's end to its heat map, and the longest main-thread pause in milliseconds."""
    app.enter_spec(f"B: {dtype}[{side}, {side}]\nB[i, j] = i - j")
    app.page.get_by_label("Verify").uncheck()
    app.page.evaluate(PAUSE_MONITOR_SCRIPT)
    app.page.locator("#run").click()
    app.page.locator("#status .succeeded").wait_for()
    job_end_time = time.perf_counter()
    app.panel.locator("canvas").wait_for()
    render_time_s = time.perf_counter() - job_end_time
    for view, selector in (("Line", "svg"), ("Table", "table"), ("Heat map", "canvas")):
        app.select_radio(view)
        app.panel.locator(selector).wait_for()
    return render_time_s, app.page.evaluate("window.maxPauseMs")


def main() -> None:
    """Print a Markdown table with one row per dtype."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096, help="the extent of the square output; at most 4096")
    parser.add_argument("--url", help="the URL of a running service; without it, one is started")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        url = options.url or stack.enter_context(running_service()).url
        app = PlaygroundPage(stack.enter_context(running_browser()), url).open_page()
        print(f"| Output of {options.side**2:,} elements | Job's end to heat map | Longest pause |\n|---|---|---|")
        for dtype in ("float16", "float32", "int64"):
            render_time_s, max_pause_ms = measure_rendering(app, dtype, options.side)
            print(f"| `{dtype}` | {render_time_s:.1f} s | {max_pause_ms:.0f} ms |")


if __name__ == "__main__":
    main()
