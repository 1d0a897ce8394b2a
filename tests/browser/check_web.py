"""check_web.py [DIR]: drives `ctl web` as Ann and as Bob, and saves pictures of the pages in DIR.

`tests/e2e/web.rs` sets up the cluster and the variables. Its jobs are:

    1  Bob's, whose GPU is idle      2  Ann's sweep, which has ended      3  the same, whose last point waits for `go`
    4  Bob's, which works            5  Ann's, which waits for the GPUs of those two
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from chromium import CheckFailed, expect, expect_equal, open_page

SITE = os.environ["SITE"]
HOSTILE = "<img src=x onerror=alert(1)>"
PHONE_WIDTH = 375


def await_text(page, selector, part):
    page.wait_for(f"{part!r} in {selector} of {page.driver.current_url}", lambda: part in "".join(page.texts(selector)))


def visit(page, path, selector, part):
    page.driver.get(SITE + path)
    await_text(page, selector, part)


def press(page, *keys):
    ActionChains(page.driver).send_keys(*keys).perform()


def tab_to(page, label):
    """Only the keyboard is used, so that all that is done here can be done with it."""
    page.wait_for(label, lambda: label in page.texts("a, button"))
    for _ in range(100):
        press(page, Keys.TAB)
        if page.driver.execute_script("return document.activeElement.textContent") == label:
            return
    raise CheckFailed(f"Tab doesn't lead to {label}")


def activate(page, label):
    tab_to(page, label)
    press(page, Keys.ENTER)


def sign_in(page, token):
    page.wait_for("the form", lambda: page.find_all("#token"))[0].clear()
    page.find_all("#token")[0].send_keys(token, Keys.ENTER)


def check_looks(page, name):
    """Checks the present page in the light, in the dark and on a phone."""
    expect_equal("injected elements", len(page.find_all("img, b, iframe, [onerror], main script")), 0)
    colours = set()
    for scheme, width in [("dark", 1280), ("light", PHONE_WIDTH), ("light", 1280)]:
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        page.resize(1000, width)
        colours.add(page.find_all("body")[0].value_of_css_property("color"))
        widest = page.driver.execute_script("return document.documentElement.scrollWidth")
        expect(widest <= width, f"{name} is {widest} wide in a window of {width}")
        for directory in sys.argv[1:]:
            page.resize(min(2400, page.driver.execute_script("return document.body.scrollHeight")), width)
            (Path(directory) / f"{name}-{scheme}-{width}.png").write_bytes(page.driver.get_screenshot_as_png())
    expect_equal(f"colours of {name}", len(colours), 2)


def check_cluster(page):
    await_text(page, ".gpu.is-idle", "1 notebook of bob")
    expect_equal("idle GPUs", len(page.find_all(".gpu.is-idle")), 1)
    await_text(page, "#overview table", "needs 4 GPUs")
    await_text(page, "#nodes", "3.8 rates of ann")
    expect_equal("counts of GPUs", page.texts(".tiles strong"), ["1", "3", "2", "1", "1"])
    check_looks(page, "cluster")


def check_list(page):
    activate(page, "Jobs")
    await_text(page, "#job-list", "serve-70b")
    expect_equal("jobs", page.column("#job-list", "job"), list("54321"))
    check_looks(page, "jobs")
    page.driver.find_element(By.NAME, "user").send_keys("bob", Keys.ENTER)
    page.wait_for("the filter in the address", lambda: "user=bob" in page.driver.current_url)
    page.driver.refresh()
    await_text(page, "#job-list", "notebook")
    expect_equal("Bob's jobs", page.column("#job-list", "job"), ["4", "1"])


def check_live_sweep(page):
    visit(page, "/jobs/3", "#points", HOSTILE)
    check_looks(page, "sweep")
    visit(page, "/jobs/3.8", "#log", "<script>alert(1)</script> speed 1605")
    await_text(page, "#readings", "Power, W")
    check_looks(page, "point")
    log_tab = page.driver.current_window_handle
    page.driver.switch_to.new_window("tab")
    visit(page, "/results?jobs=3", "#results", "805")
    expect_equal("states", page.column("#results", "state").count("succeeded"), 7)
    Path("go").touch()
    page.wait_for("the last point", lambda: page.column("#results", "state").count("succeeded") == 8)
    expect(page.find_all('#plots figure[data-title="tokens_per_s"] .series'), "nothing is plotted")
    check_looks(page, "results")
    page.driver.close()
    page.driver.switch_to.window(log_tab)
    await_text(page, "#log", "finished")

    activate(page, "Download outputs")
    archive = page.downloads / "outputs-3.8.tar"
    page.wait_for("the download", archive.exists)
    with tarfile.open(archive) as outputs:
        expect_equal("outputs", [Path(file.name).name for file in outputs if file.isfile()], ["out.html"])


def check_comparison(page):
    visit(page, "/jobs/3", "#about", "succeeded")
    activate(page, "Results")
    await_text(page, "#results", HOSTILE)
    visit(page, "/compare?new=3", "h1", "Compare")
    page.driver.find_element(By.NAME, "base").send_keys("2", Keys.ENTER)
    await_text(page, "#comparison", "tokens_per_s")
    rows = zip(*(page.column("#comparison", name) for name in ("label", "rate", "metric", "ratio")), strict=True)
    ratios = [float(row[3]) for row in rows if row[:3] == ("plain", "1", "tokens_per_s")]
    expect(len(ratios) == 1 and abs(ratios[0] - 205 / 105) < 0.01, f"the ratio is {ratios}")
    check_looks(page, "compare")


def check_actions(page):
    visit(page, "/jobs/5", "#about", "needs 4 GPUs")
    activate(page, "Hold")
    activate(page, "Release")
    await_text(page, "#status", "released")
    activate(page, "Cancel")
    page.driver.switch_to.alert.accept()
    await_text(page, "#about .state", "cancelled")
    activate(page, "Retry")
    await_text(page, "#about .state", "pending")


def check_another_user(page):
    activate(page, "Sign out")
    sign_in(page, os.environ["BOB"])
    await_text(page, "#caller", "bob")
    visit(page, "/jobs/3", "#about", "another user's")
    expect_equal("what Bob may do", page.texts("#about a, #about button, #points *, #log"), [])
    for path in ("/jobs/3.8", "/results?jobs=3", "/compare?base=2&new=3"):
        visit(page, path, "#problem", "ann")
        expect("tokens_per_s" not in page.texts("main")[0], f"{path} shows Ann's results")
    visit(page, "/jobs", "#job-list", "serve-70b")
    visit(page, "/", "#nodes", "4 finetune of bob")
    submit = ["ctl", "submit", "--name", HOSTILE, "--gpus=9", "--allow-unplaceable", "--run=true"]
    subprocess.run(submit, check=True)
    await_text(page, "#overview table", HOSTILE)
    visit(page, "/jobs/1", "#about", "GPUs idle")
    activate(page, "Cancel")
    page.driver.switch_to.alert.accept()
    await_text(page, "#about .state", "cancelled")


def check_console_and_network(page):
    errors = [entry["message"] for entry in page.driver.get_log("browser") if entry["level"] in ("SEVERE", "WARNING")]
    expect_equal("errors", [it for it in errors if "status of 401" not in it and "status of 403" not in it], [])
    events = [json.loads(entry["message"])["message"] for entry in page.driver.get_log("performance")]
    requests = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    urls = [request["request"]["url"] for request in requests if request["documentURL"].startswith(SITE)]
    expect(urls, "no request was logged")
    expect_equal("requests to others", [url for url in urls if not url.startswith(SITE)], [])


def main():
    with open_page(SITE, [("berth.test", os.environ["SITE_HOST"])]) as page:
        sign_in(page, "a guess")
        await_text(page, "#problem", "token")
        check_looks(page, "sign-in")
        sign_in(page, os.environ["ANN"])
        check_cluster(page)
        check_list(page)
        check_live_sweep(page)
        check_comparison(page)
        check_actions(page)
        check_another_user(page)
        check_console_and_network(page)


if __name__ == "__main__":
    try:
        main()
    except CheckFailed as failure:
        sys.exit(f"check_web: {failure}")
