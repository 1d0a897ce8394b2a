"""check_schema.py DASHBOARD...: prints whatever in them Grafana's schema doesn't allow.

Grafana's Foundation SDK has that schema as typed classes. Its own parser accepts anything, so this walks the types.
"""

import enum
import importlib
import inspect
import json
import re
import sys
import types
import typing
from pathlib import Path

from grafana_foundation_sdk.models import dashboard, prometheus


def fields(model):
    """The type of each JSON key."""
    hints = typing.get_type_hints(model)
    keys = re.findall(r'"(\w+)"(?::|\] =) self\.(\w+)', inspect.getsource(model.to_json))
    return {key: hints[attribute] for key, attribute in keys}


def panel_mistakes(panel, path):
    """The parts whose schema depends on the kind of panel and of data source."""
    plugin = importlib.import_module(f"grafana_foundation_sdk.models.{panel['type']}")
    yield from mistakes(panel["options"], plugin.Options, f"{path}.options")
    if custom := panel["fieldConfig"]["defaults"].get("custom"):
        yield from mistakes(custom, plugin.FieldConfig, f"{path}.custom")
    yield from mistakes(panel["targets"], list[prometheus.Dataquery], f"{path}.targets")


def mistakes(value, kind, path):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is object or kind is typing.Any or getattr(kind, "__module__", "").endswith(".variants"):
        return
    if origin in (typing.Union, types.UnionType):
        choices = [choice for choice in arguments if choice is not types.NoneType]
        yield from min((list(mistakes(value, choice, path)) for choice in choices), key=len)
    elif origin is list and isinstance(value, list):
        for index, item in enumerate(value):
            yield from mistakes(item, arguments[0], f"{path}[{index}]")
    elif hasattr(kind, "to_json") and isinstance(value, dict):
        known = fields(kind)
        for key, item in value.items():
            yield from mistakes(item, known[key], f"{path}.{key}") if key in known else [f"{path}: no field {key}"]
        if kind is dashboard.Panel:
            yield from panel_mistakes(value, path)
    elif origin is typing.Literal or isinstance(kind, enum.EnumMeta):
        if value not in (arguments or [member.value for member in kind]):
            yield f"{path}: {value!r} isn't among the choices"
    elif type(value) not in ((int, float) if kind is float else (origin or kind,)):
        yield f"{path}: {value!r} isn't {kind}"


for file in map(Path, sys.argv[1:]):
    board = json.loads(file.read_text())
    # As the schema has it, a panel may also be a row, which would hide its mistakes behind a row's fewer.
    found = [*mistakes(board.pop("panels"), list[dashboard.Panel], "panels"), *mistakes(board, dashboard.Dashboard, "")]
    for mistake in found:
        print(f"{file.name}: {mistake}")
