"""A headless Chromium: the one that `CHROMIUM` names, or else the one on the PATH."""

import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


def find_chromium():
    return os.environ.get("CHROMIUM") or shutil.which("chromium")


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS)
        with contextlib.closing(browser):
            yield browser
