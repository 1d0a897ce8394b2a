"""Headless Chromium. It needs Debian's chromium, chromium-driver and python3-selenium, and so /usr/bin/python3."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from selenium import webdriver
from selenium.common.exceptions import TimeoutException
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

WIDTH = 1280
TIMEOUT_S = 60


class CheckFailed(Exception):
    pass


def expect(condition, message):
    if not condition:
        raise CheckFailed(message)


def expect_equal(what, actual, expected):
    expect(actual == expected, f"{what}: expected {expected!r}, got {actual!r}")


def find_program(name):
    path = shutil.which(name)
    expect(path, f"{name} not found: apt-get install chromium chromium-driver python3-selenium")
    return path


class Page:
    def __init__(self, driver, url, downloads):
        self.driver = driver
        self.url = url
        self.downloads = downloads

    def wait_for(self, what, condition):
        try:
            return WebDriverWait(self.driver, TIMEOUT_S, poll_frequency=0.05).until(lambda _: condition())
        except TimeoutException:
            raise CheckFailed(f"timed out waiting for {what}") from None

    def find_all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return self.driver.execute_script(script, selector)

    def chooser(self, control):
        return Select(self.driver.find_element(By.ID, control))

    def chosen(self, control):
        return self.chooser(control).first_selected_option.text

    def choose(self, control, label):
        self.chooser(control).select_by_visible_text(label)

    def column(self, section, name):
        headers = self.texts(f"{section} th")
        expect(name in headers, f"{section} has no column {name!r}, only {headers!r}")
        return self.texts(f"{section} td:nth-child({headers.index(name) + 1})")

    def sort_results(self, name):
        self.find_all("#results th button")[self.texts("#results th").index(name)].click()

    def resize(self, height, width=WIDTH):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def hover(self, figure, point):
        """Moves the mouse to a point given in the figure's own coordinates, and returns the tooltip's entries."""
        script = """
            const [svg, x, y] = arguments;
            const point = new DOMPoint(x, y).matrixTransform(svg.getScreenCTM());
            return [Math.round(point.x), Math.round(point.y)];
        """
        actions = ActionBuilder(self.driver, duration=0)
        actions.pointer_action.move_to_location(*self.driver.execute_script(script, *self.find_all(figure), *point))
        actions.perform()
        self.wait_for("the tooltip", self.find_all("#tooltip")[0].is_displayed)
        return dict(zip(self.texts("#tooltip dt"), self.texts("#tooltip dd"), strict=True))


@contextmanager
def open_page(url, hosts=()):
    """Only the `hosts` can be reached, which are pairs of a name and an address."""
    options = webdriver.ChromeOptions()
    options.binary_location = find_program("chromium")
    options.accept_insecure_certs = True
    # Chromium's sandbox refuses to start as root, and /dev/shm is small in containers.
    for flag in ("--headless=new", "--no-sandbox", "--disable-dev-shm-usage", "--disable-gpu", "--hide-scrollbars"):
        options.add_argument(flag)
    # Any other request is still logged, but can't leave the machine.
    rules = [f"MAP {name} {address}" for name, address in [*hosts, ("*", "~NOTFOUND")]]
    options.add_argument(f"--host-resolver-rules={', '.join(rules)}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    service = Service(find_program("chromedriver"))
    with tempfile.TemporaryDirectory() as downloads, webdriver.Chrome(service=service, options=options) as driver:
        page = Page(driver, url, Path(downloads))
        driver.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": downloads})
        page.resize(1000)
        driver.get(url)
        yield page
