"""Pages in a real Chromium, which may fetch nothing and log no error."""

import shutil
from contextlib import contextmanager

import pytest

HOSTILE = '</script><script>window.ran = 1</script><img src="x.png" onerror="window.ran = 1"><!-- {{ 7 * 7 }} &amp;'


@contextmanager
def chromium():
    """Yields `show(path)`, a context that gives Playwright's page."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs chromium on the PATH")
    api = pytest.importorskip("playwright.sync_api")

    @contextmanager
    def show(path):
        requests, errors = [], []
        with browser.new_context(offline=True, viewport={"width": 1400, "height": 900}) as context:
            context.on("request", lambda request: requests.append(request.url))
            page = context.new_page()
            page.on("pageerror", errors.append)
            page.on("console", lambda message: message.type == "error" and errors.append(message.text))
            page.goto(path.as_uri())
            assert not errors
            yield page
            assert not any(frame.evaluate("window.ran") or frame.locator("img").count() for frame in page.frames)
        assert (requests, errors) == ([path.as_uri()], [])

    # No name resolves, so the browser's own services reach nothing either.
    options = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    with api.sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=options) as browser:
        yield show
