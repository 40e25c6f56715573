import shutil
from importlib.util import find_spec

import pytest


@pytest.fixture
def page(need):
    """A page in a real browser."""
    browser_path = need(shutil.which("chromium") or shutil.which("google-chrome"), "chromium")
    need(find_spec("playwright"), "playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path)
        yield browser.new_page(viewport={"width": 1400, "height": 1000})
        browser.close()
