"""A real browser, and checks of what it has laid out."""

import os
import shutil
from contextlib import contextmanager

import pytest

BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range(), broken = [];
  while (walker.nextNode()) {
    for (const { 0: word, index } of walker.currentNode.data.matchAll(/\\p{L}+/gu)) {
      range.setStart(walker.currentNode, index);
      range.setEnd(walker.currentNode, index + word.length);
      if (new Set([...range.getClientRects()].map(({ top }) => Math.round(top))).size > 1) broken.push(word);
    }
  }
  return broken;
}"""


@contextmanager
def launched():
    """Start Chromium, or the program that TAXOSCOPE_TEST_BROWSER names.

    Debian's firefox-esr 153 needs Playwright 1.58, since 1.66 sends it a command that it does not know.
    """
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which(name := os.environ.get("TAXOSCOPE_TEST_BROWSER", "chromium"))):
        pytest.skip(f"needs {name}")
    with sync_playwright() as playwright:
        if "firefox" in name:
            yield playwright.firefox.launch(executable_path=program, channel="moz-firefox")
        else:
            yield playwright.chromium.launch(executable_path=program)


@contextmanager
def browser_page(browser, address, width, height=800, **options):
    """Fails on any error, alert or request to another place, and on a page wider than the screen.

    The server's refusal of an action is no error.
    """
    trouble, allowed = [], ("data:", address.partition("?")[0])
    with browser.new_context(viewport={"width": width, "height": height}, has_touch=True, **options) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        for event in ("pageerror", "dialog"):
            page.on(event, lambda problem: trouble.append(problem))
        page.on("console", lambda said: said.type != "error" or "409" in said.text or trouble.append(said.text))
        page.on("request", lambda request: request.url.startswith(allowed) or trouble.append(request))
        page.goto(address)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert trouble == [], trouble


def tap(target):
    """Playwright sends Firefox no touches, so there it is a click."""
    target.click() if target.page.context.browser.browser_type.name == "firefox" else target.tap()


def on_screen(page, selector):
    """Return whether all of the element is within the window."""
    box, size = page.locator(selector).first.bounding_box(), page.viewport_size
    return (
        bool(box) and 0 <= box["x"] <= size["width"] - box["width"] and 0 <= box["y"] <= size["height"] - box["height"]
    )


def broken_words(page):
    """Return the words that are laid out on more than one line."""
    return page.evaluate(BROKEN_WORDS)


def has_focus(page, selector):
    return page.evaluate("(selector) => document.activeElement.matches(selector)", selector)
