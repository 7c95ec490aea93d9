"""Real schemas and calls, judged beside an independent validator."""

import json

import pytest
from jsonschema import Draft202012Validator

from tests.arguments import bfcl
from toolbus_executor.arguments import Arguments, InvalidArguments


def closed(schema):
    schema = dict(schema)
    if "properties" in schema:
        declared = dict.fromkeys(schema.get("required", ()), True)
        schema["properties"] = declared | {name: closed(sub) for name, sub in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    return schema


def without_stand_ins(schema, value):
    if isinstance(value, list):
        return [without_stand_ins(schema.get("items", {}), item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = schema.get("properties", {})
    optional = {name for name in fields if name not in schema.get("required", ())}
    return {
        name: without_stand_ins(fields.get(name, {}), item)
        for name, item in value.items()
        if item is not None or name not in optional or Draft202012Validator(fields[name]).is_valid(None)
    }


@pytest.fixture(scope="module")
def judged():
    """Every call, with its tool and what the independent validator makes of it."""
    found = []
    for _, _, schema, calls in bfcl.tools():
        arguments, validator = Arguments.from_schema(schema), Draft202012Validator(closed(schema))
        for call in calls:
            meant = without_stand_ins(schema, call)
            found.append((arguments, schema, call, meant if validator.is_valid(meant) else None))
    return found


def test_a_call_is_accepted_exactly_when_the_independent_validator_accepts_it(judged):
    for arguments, _, call, meant in judged:
        try:
            value = arguments.read(json.dumps(call).encode())[1]
        except InvalidArguments:
            value = None
        assert value == meant, call
    assert 1100 < sum(meant is not None for *_, meant in judged) < len(judged)


def mutations(schema, call):
    yield "stray", {**call, "stray": "SECRET"}
    for name in schema.get("required", ())[:1]:
        yield name, {key: value for key, value in call.items() if key != name}
    for name, value in call.items():
        if kind := schema["properties"].get(name, {}).get("type"):
            yield name, {**call, name: ["SECRET"] if kind == "string" else json.dumps(value)}
        if isinstance(value, dict) and "properties" in schema["properties"].get(name, {}):
            yield f"{name}.stray", {**call, name: {**value, "stray": "SECRET"}}


def test_mutations_are_refused_with_the_field_named(judged):
    for arguments, schema, _, meant in judged:
        for name, mutated in mutations(schema, meant) if meant is not None else ():
            with pytest.raises(InvalidArguments) as caught:
                arguments.read(json.dumps(mutated).encode())
            assert f'"{name}"' in str(caught.value)
            assert "SECRET" not in str(caught.value)
