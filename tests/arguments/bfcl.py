"""The Berkeley Function Calling Leaderboard's tools and correct calls, as JSON Schema and plain arguments."""

import json
from functools import cache
from pathlib import Path

import pytest

DATA = Path(__file__).parents[3] / "shared" / "data"
TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def folder(name):
    if not (DATA / name).is_dir():
        pytest.skip(f"../shared/data/{name} is absent")
    return DATA / name


def to_schema(node):
    node = dict(node)
    if node.get("type") == "any":
        del node["type"]
    elif "type" in node:
        node["type"] = TYPES.get(node["type"], node["type"])
    if "properties" in node:
        node["properties"] = {name: to_schema(sub) for name, sub in node["properties"].items()}
    if "items" in node:
        node["items"] = to_schema(node["items"])
    return node


def first_choice(answer):
    """An answer lists the acceptable values of each argument; "" means that it may be left out."""
    if isinstance(answer, list):
        return [first_choice(item) for item in answer]
    if not isinstance(answer, dict):
        return answer
    listed = {name: held if isinstance(held, list) else [held] for name, held in answer.items()}
    return {name: first_choice(values[0]) for name, values in listed.items() if values and values[0] != ""}


@cache
def tools():
    """(name, description, schema, correct calls) for every tool."""
    found = []
    for path in sorted(folder("bfcl").glob("*.json")):
        answers = lines(path.parent / "possible_answer" / path.name)
        for case, answer in zip(lines(path), answers, strict=True):
            for tool in case["function"]:
                name = tool["name"]
                calls = [first_choice(call[name]) for call in answer["ground_truth"] if name in call]
                found.append((name, tool["description"], to_schema(tool["parameters"]), calls))
    return found
