"""A real browser."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def browser_page(address, width, offline=False):
    """Fails on any error, alert or request to another place, and on a page wider than the screen."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium, which .ci/run installs")
    trouble, allowed = [], ("data:", address.partition("?")[0])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=offline, has_touch=True)
        page.set_default_timeout(120_000)
        for event in ("pageerror", "dialog"):
            page.on(event, lambda problem: trouble.append(problem))
        page.on("console", lambda message: message.type != "error" or trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(allowed) or trouble.append(request))
        page.goto(address)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert trouble == [], trouble
