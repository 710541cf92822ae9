"""The browser, for the tests of the web page."""

import pytest

from support.programs import lacking


@pytest.fixture(scope="module")
def chromium():
    from support.browser import Browser, find_chromium

    browser = Browser(*find_chromium() or lacking("chromium", "install chromium-driver"))
    yield browser
    browser.driver.quit()


@pytest.fixture
def page(chromium):
    """Checks after the test that no script failed and the content policy blocked nothing."""
    yield chromium
    chromium.run("localStorage.clear(); sessionStorage.clear()")
    chromium.driver.get("about:blank")
    chromium.emulate()
    assert chromium.errors() == []
