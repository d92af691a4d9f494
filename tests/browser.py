"""A page in the machine's own Chromium, which can reach no host."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def browser():
    """Gives a function from a file to its page, and to the errors and requests that the page has caused."""
    if CHROMIUM is None:
        pytest.skip("no chromium is on the PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        chromium = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)

        def visit(file, **device):
            for context in chromium.contexts:  # an open page goes on drawing
                context.close()
            device.setdefault("viewport", {"width": 1200, "height": 900})
            page, troubles = chromium.new_page(offline=True, **device), []
            page.on("pageerror", troubles.append)
            page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
            page.on("request", lambda request: request.url != file.as_uri() and troubles.append(request.url))
            page.goto(file.as_uri())
            return page, troubles

        yield visit
        chromium.close()
