"""Checks a page written by `ctl report` in headless Chromium, and exits 0 if it is right.

Without --expect-plots, the page must be the report of this job, run on a simulated GPU of node `a`:

    name: <b>demo</b>
    sweep: label in HOSTILE and PIPED, times batch in BATCHES; repeat: 2
    tokens_per_s = 100 * batch + 10 * round (1 or 2), plus 1000 for PIPED
    latency_ms = 5 * batch for PIPED, else 7 * batch
"""

import argparse
import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

from selenium.webdriver.common.by import By

from chromium import CheckFailed, expect, expect_equal, open_page

JOB_NAME = "<b>demo</b>"
HOSTILE = "</script><img src=x onerror=alert(1)>"
PIPED = "a|b"
BATCHES = [1, 2, 4, 8, 16]
THROUGHPUT = '#plots figure[data-title="tokens_per_s"]'


def marker_positions(series):
    path = series.find_element(By.CLASS_NAME, "markers").get_attribute("d")
    return [(float(x), float(y)) for x, y in re.findall(r"M(-?[\d.]+) (-?[\d.]+)", path)]


def evenly_spaced(positions):
    gaps = [positions[i + 1][0] - positions[i][0] for i in range(len(positions) - 1)]
    return max(gaps) - min(gaps) < 0.5


def check_console(page):
    errors = [entry["message"] for entry in page.driver.get_log("browser") if entry["level"] in ("SEVERE", "WARNING")]
    expect_equal("console errors", errors, [])


def check_network(page):
    events = [json.loads(entry["message"])["message"] for entry in page.driver.get_log("performance")]
    requests = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    urls = [request["request"]["url"] for request in requests if request["documentURL"] == page.url]
    expect_equal("requests", urls, [page.url])
    policies = [meta.get_attribute("content") for meta in page.find_all('meta[http-equiv="Content-Security-Policy"]')]
    expect(any("default-src 'none'" in policy for policy in policies), "no Content-Security-Policy forbids the network")


def check_nothing_injected(page):
    expect_equal("injected elements", len(page.find_all("img, b, iframe, [onerror], [src]")), 0)
    expect_equal("script elements", len(page.find_all("script")), 2)


def check_plots_have_points(page, metrics):
    figures = {figure.get_attribute("data-title"): figure for figure in page.find_all("#plots figure")}
    for metric in metrics:
        expect(metric in figures, f"no plot of {metric}, only of {list(figures)}")
        series = figures[metric].find_elements(By.CLASS_NAME, "series")
        expect(any(marker_positions(one) for one in series), f"the plot of {metric} has no points")


def check_default_view(page):
    expect_equal("title", page.texts("h1"), [JOB_NAME])
    plotted = [figure.get_attribute("data-title") for figure in page.find_all("#plots figure")]
    expect_equal("plotted metrics", sorted(plotted), ["duration_s", "latency_ms", "tokens_per_s"])
    expect_equal("x axis", (page.chosen("choose-x"), page.chosen("choose-x-scale")), ("batch", "log"))
    expect_equal("x ticks", page.texts(f"{THROUGHPUT} .x-axis .tick"), [str(batch) for batch in BATCHES])
    expect_equal("legend", page.texts(f"{THROUGHPUT} .legend .entry"), [HOSTILE, PIPED])
    lines = [marker_positions(series) for series in page.find_all(f"{THROUGHPUT} .series")]
    expect_equal("points in each series", [len(line) for line in lines], [5, 5])
    expect(all(evenly_spaced(line) for line in lines), "doubling batches are not evenly spaced on the log scale")


def check_repeats(page):
    bars = [path.get_attribute("d").count("M") for path in page.find_all(f"{THROUGHPUT} .error-bars")]
    expect_equal("error bars in each series", bars, [5, 5])
    of_equal_repeats = page.find_all('#plots figure[data-title="latency_ms"] .error-bars')
    expect_equal("error bars on equal repeats", of_equal_repeats, [])
    tooltip = page.hover(f"{THROUGHPUT} svg", marker_positions(page.find_all(f"{THROUGHPUT} .series")[0])[2])
    shown = [tooltip.get(name) for name in ("label", "batch", "tokens_per_s")]
    expect_equal("tooltip", shown, [HOSTILE, "4", "415 ± 7.07 (n = 2)"])


def check_saving(page):
    page.find_all(f"{THROUGHPUT} .save")[0].click()
    saved = page.downloads / "tokens_per_s.svg"
    page.wait_for("the saved plot", lambda: saved.exists() and saved.read_bytes().endswith(b"</svg>"))
    texts = [node.text for node in ElementTree.parse(saved).iter("{http://www.w3.org/2000/svg}text")]
    expect({"tokens_per_s", HOSTILE, PIPED} <= set(texts), f"the saved plot lacks its title or legend: {texts!r}")


def check_changing_axes(page):
    page.choose("choose-x-scale", "linear")
    expect(not evenly_spaced(marker_positions(page.find_all(f"{THROUGHPUT} .series")[0])), "the scale is still log")
    page.choose("choose-panels", "label")
    expect_equal("panels", len(page.find_all(f"{THROUGHPUT} .panel")), 2)
    page.choose("choose-x", "label")
    expect_equal("x axis", page.texts(f"{THROUGHPUT} .x-axis .title"), ["label"])
    expect_equal("legend", page.texts(f"{THROUGHPUT} .legend .entry"), [str(batch) for batch in BATCHES])


def check_pareto_front(page):
    def front():
        return list(zip(page.column("#pareto", "label"), map(int, page.column("#pareto", "batch")), strict=True))

    objectives = [page.chosen(f"pareto-{control}") for control in ("x", "x-direction", "y", "y-direction")]
    expect_equal("objectives", objectives, ["latency_ms", "lower", "tokens_per_s", "higher"])
    expect_equal("front", front(), [(PIPED, batch) for batch in BATCHES])
    drawn = [len(marker_positions(series)) for series in page.find_all("#pareto .series")]
    expect_equal("points off and on the front", drawn, [5, 5])
    page.choose("pareto-x-direction", "higher")
    expect_equal("front for the highest latency", front(), [(HOSTILE, 16), (PIPED, 16)])


def check_sorting(page):
    values = sorted(100 * batch + extra for batch in BATCHES for extra in (10, 20, 1010, 1020))
    for order, expected in (("ascending", values), ("descending", values[::-1])):
        page.sort_results("tokens_per_s")
        expect_equal(f"tokens_per_s, {order}", list(map(float, page.column("#results", "tokens_per_s"))), expected)
    page.sort_results("batch")
    expect_equal("batch, ascending", list(map(int, page.column("#results", "batch"))), sorted(BATCHES * 4))
    expect_equal("labels", set(page.column("#results", "label")), {HOSTILE, PIPED})


def check_job_file_and_hardware(page):
    files = [block.text for block in page.find_all("#jobs pre")]
    expect(len(files) == 1 and HOSTILE in files[0], f"the job file is not shown: {files!r}")
    facts = dict(zip(page.texts("#hardware dt"), (fact.text for fact in page.find_all("#hardware dd")), strict=True))
    expect_equal("hardware", (facts.get("Nodes"), facts.get("GPU models")), ("a", "Simulated GPU"))


def check_answer(page, words):
    shown = [section.get_attribute("id") for section in page.find_all("main section") if section.is_displayed()]
    expect_equal("the first sections", shown[:2], ["answer", "latency"])
    expect(words in page.texts("#answer dd.answer")[0], f"the answer lacks {words!r}: {page.texts('#answer dd')!r}")
    expect_equal("figures of the search's path", len(page.find_all("#answer figure")), 2)
    expect("the answer" in page.texts("#answer .legend .entry"), "the path doesn't mark the answer")
    expect(any(marker_positions(series) for series in page.find_all("#latency .series")), "no latency is plotted")


def check_power(page):
    expect(page.find_all("#power .series") and page.find_all("#power .band"), "there is no power with its window")
    second = page.chooser("power-point").options[1].text
    page.choose("power-point", second)
    expect_equal(
        "title", page.find_all("#power figure")[0].get_attribute("data-title"), f"Power of {second.split()[0]}"
    )


def save_screenshot(page, path):
    """Pictures the page down to the end of its second row of plots."""
    script = "return [...document.querySelectorAll('#plots figure')].map((f) => f.getBoundingClientRect().bottom)"
    row_ends = sorted({round(bottom) for bottom in page.driver.execute_script(script)})[:2]
    page.resize(row_ends[-1] + 15 if row_ends else 600)
    path.write_bytes(page.driver.get_screenshot_as_png())
    page.resize(1000)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path, metavar="FILE.html")
    parser.add_argument("--expect-plots", metavar="A,B", help="accept any report that plots these metrics")
    parser.add_argument("--expect-ticks", metavar="A,B", help="the labels on the x axis of the first plot")
    parser.add_argument("--expect-answer", metavar="WORDS", help="the report is of a search with this in its answer")
    parser.add_argument("--expect-power", action="store_true", help="it has several points' power, with their windows")
    parser.add_argument("--screenshot", type=Path, metavar="F.png", help="save a picture of the top of the page")
    args = parser.parse_args()
    if not args.report.is_file():
        parser.error(f"{args.report} is not a file")

    with open_page(args.report.resolve().as_uri()) as page:
        # The page is drawn before its load event, so a script that failed has said so by now.
        check_console(page)
        page.wait_for("the page to be drawn", lambda: page.find_all("body[data-ready]"))
        if args.screenshot:
            save_screenshot(page, args.screenshot)
        if args.expect_answer:
            check_answer(page, args.expect_answer)
        if args.expect_power:
            check_power(page)
        if args.expect_ticks is not None:
            ticks = page.texts("#plots figure:first-child .x-axis .tick")
            expect_equal("x ticks", ticks, args.expect_ticks.split(","))
        if args.expect_plots is not None:
            check_plots_have_points(page, args.expect_plots.split(","))
        else:
            check_default_view(page)
            check_repeats(page)
            check_saving(page)
            check_changing_axes(page)
            check_pareto_front(page)
            check_sorting(page)
            check_job_file_and_hardware(page)
        check_nothing_injected(page)
        check_console(page)
        check_network(page)


if __name__ == "__main__":
    try:
        main()
    except CheckFailed as failure:
        sys.exit(f"check_report: {failure}")
