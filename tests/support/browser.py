"""The Chromium that is on PATH, driven by Playwright."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.support.tools import find_tool


@contextlib.contextmanager
def open_page(url):
    """The page, and a list that collects its errors and any request to another origin."""
    path = find_tool("chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path).new_page()
        complaints = []
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: complaints.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith(url) or complaints.append(request.url)
        )
        page.goto(url)
        yield page, complaints
