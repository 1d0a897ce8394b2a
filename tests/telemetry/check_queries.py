"""check_queries.py CHART URL: runs every query of the dashboards and alerts, and prints each that gives no data."""

import json
import math
import re
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

chart, url = Path(sys.argv[1]), sys.argv[2]


def ask(path, **parameters):
    try:
        return json.load(urllib.request.urlopen(f"{url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]
    except urllib.error.HTTPError as error:
        sys.exit(f"{parameters}: {error.read()}")


def check(what, query, labels):
    """`labels` is text in which the answer's labels are named."""
    series = [one for one in ask("query", query=query)["result"] if math.isfinite(float(one["value"][1]))]
    wanted = re.findall(r"berth_\w+", labels)
    if not series or not all(label in one["metric"] for one in series for label in wanted):
        print(f"{what}: {query}")
    return series


for file in sorted(chart.glob("dashboards/*.json")):
    board, chosen = json.loads(file.read_text()), {"__rate_interval": "10m", "__range": "10m"}

    def fill(text, chosen=chosen):
        # The test's samples span seconds, so a subquery's steps must be shorter too.
        return re.sub(r"\$(\w+)", lambda name: chosen[name[1]], text).replace(":1m]", ":1s]")

    for variable in board["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", fill(variable["query"])).groups()
        series = check(f"{file.name}: ${variable['name']}", selector, label)
        first = min((one["metric"][label] for one in series), default="")
        chosen[variable["name"]] = variable.get("allValue", first)
    for panel in board["panels"]:
        for target in panel["targets"]:
            check(f"{file.name}: {panel['title']}", fill(target["expr"]), target["legendFormat"])

for rule in yaml.safe_load((chart / "alerts.yaml").read_text())["groups"][0]["rules"]:
    if ask("query", query=rule["expr"])["result"]:
        check(rule["alert"], rule["expr"], str(rule["annotations"]))
        print("holds:", rule["alert"])
