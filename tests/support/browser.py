"""Headless Chromium on the web page, driven as a user would drive it."""

import shutil
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from selenium import webdriver
from selenium.common import TimeoutException
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.wait import WebDriverWait

DESKTOP, PHONE = (1280, 800), (375, 740)


def find_chromium() -> tuple[str, str] | None:
    """The browser and its driver. Given both, Selenium downloads nothing."""
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    return (browser, driver) if browser and driver else None


class Browser:
    def __init__(self, browser: str, driver: str) -> None:
        options = webdriver.ChromeOptions()
        options.binary_location = browser
        for flag in (
            "--headless=new",
            "--no-sandbox",  # which cannot start as root
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-features=BackForwardCache",
            "--force-prefers-reduced-motion",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ):
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(driver))
        self.emulate()

    def emulate(self, size: tuple[int, int] = DESKTOP, scheme: str = "light") -> None:
        screen = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)

    def open(self, url: str, **route: object) -> None:
        """Loads the page anew."""
        self.driver.get("about:blank")
        self.driver.get(f"{url}/#{urlencode(route)}")

    def go(self, **route: object) -> None:
        """Changes the address within the page, and returns once the page has seen that."""
        self.driver.execute_async_script(
            "addEventListener('hashchange', () => arguments[1](), {once: true});"
            "location.hash = arguments[0]",
            urlencode(route),
        )

    @property
    def route(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.driver.current_url).fragment, keep_blank_values=True))

    def run(self, script: str, *arguments: object) -> Any:
        return self.driver.execute_script(script, *arguments)

    def texts(self, selector: str) -> list[str]:
        """Of the visible elements, now."""
        found: list[str] = self.run(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter(e => e.checkVisibility()).map(e => e.innerText)",
            selector,
        )
        return found

    def until(self, condition: Callable[[], object]) -> None:
        try:
            WebDriverWait(self.driver, 60, 0.04).until(lambda _: condition())
        except TimeoutException:
            raise AssertionError(f"at {self.route}, the page says {self.texts('body')}") from None

    def settle(self) -> None:
        """Waits until nothing is loading."""
        busy = "main:not(:has(.loaded)), .waiting, [aria-busy=true]"
        self.until(lambda: self.run("return !document.querySelector(arguments[0])", busy))

    def read(self, selector: str) -> list[str]:
        """The texts, once there are some and nothing is loading."""
        self.settle()
        self.until(lambda: self.texts(selector))
        return self.texts(selector)

    def sees(self, selector: str, text: str) -> None:
        self.until(lambda: any(text in each for each in self.texts(selector)))

    def facts(self, selector: str) -> dict[str, str]:
        return dict(zip(self.read(f"{selector} dt"), self.texts(f"{selector} dd"), strict=True))

    def find(self, selector: str, text: str = "") -> WebElement:
        script = (
            "return [...document.querySelectorAll(arguments[0])]"
            ".find(e => e.checkVisibility() && e.innerText.startsWith(arguments[1]))"
        )
        self.until(lambda: self.run(script, selector, text))
        element: WebElement = self.run(script, selector, text)
        return element

    def press(self, *keys: str) -> None:
        """Types at whatever has the focus."""
        webdriver.ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def requests(self) -> list[dict[str, Any]]:
        """What the page has fetched: each one's `name` and `decodedBodySize`."""
        found: list[dict[str, Any]] = self.run(
            "return performance.getEntriesByType('resource').map(e => e.toJSON())"
        )
        return found

    def errors(self) -> list[str]:
        """Exceptions and breaches of the content policy since the last call."""
        messages = (entry["message"] for entry in self.driver.get_log("browser"))
        return [text for text in messages if "Failed to load resource" not in text]
