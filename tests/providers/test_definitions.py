"""Exported tools, against each SDK's types and each strict mode's rules."""

import json
import re
import subprocess
import sys
from typing import Annotated, Literal

import botocore.session
import pytest
from anthropic.types import ToolParam
from botocore.validate import validate_parameters
from google.genai import types as gemini
from jsonschema import Draft202012Validator
from openai.types.chat import ChatCompletionFunctionToolParam
from openai.types.responses import FunctionToolParam
from pydantic import BaseModel, Field, TypeAdapter

from tests.arguments import bfcl
from toolbus.providers import FORMATS, definitions, portable_name
from toolbus_executor.arguments import Arguments, InvalidArguments
from toolbus_schemas.catalog import ToolInfo

PORTABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
SHARED = {"type", "description", "enum", "anyOf", "$ref", "$defs", "items", "format"}
SHARED |= {"properties", "required", "additionalProperties"}
OPENAI_ONLY = {"pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
OPENAI_ONLY |= {"minItems", "maxItems"}
INT = {"type": "integer"}


class Card(BaseModel):
    kind: Literal["card"]
    label: str = "main"


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"


class Payment(BaseModel):
    amount: int = Field(ge=1, description="In cents.")
    method: Annotated[Card | Cash, Field(discriminator="kind")]
    backup: Card = Field(Card(kind="card"), description="Tried next.")
    note: str = Field("", max_length=20)
    coupon: str | None = None
    speed: Literal["slow", "fast"] = "slow"


class Tree(BaseModel):
    children: list[Tree] = []


def tool(schema, name="t", **options):
    arguments = Arguments.from_schema(schema) if isinstance(schema, dict) else Arguments.from_model(schema)
    return ToolInfo(name, "Does it.", arguments.schema, **options)


def obj(**fields):
    return {"type": "object", "properties": fields}


def nodes(schema):
    yield schema
    held = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for sub in (*held, *schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else ())):
        yield from nodes(sub)


def check_strict(schema, *, openai):
    assert schema["type"] == "object"
    assert "anyOf" not in schema
    for node in nodes(schema):
        assert node.keys() <= (SHARED | OPENAI_ONLY if openai else SHARED)
        assert node.keys() & {"type", "anyOf", "$ref"}
        assert "array" not in node.get("type", ()) or "items" in node
        assert not openai or "$ref" not in node or len(node) == 1
        if "object" in node.get("type", ()):
            assert node["additionalProperties"] is False
            assert not openai or node["required"] == list(node["properties"])


def check_anthropic_request(exported):
    schemas = [item["input_schema"] for item in exported if item.get("strict")]
    for schema in schemas:
        check_strict(schema, openai=False)
    every = [node for schema in schemas for node in nodes(schema)]
    assert len(schemas) <= 20
    assert sum(len(node.get("properties", ())) - len(node.get("required", ())) for node in every) <= 24
    assert sum("anyOf" in node or isinstance(node.get("type"), list) for node in every) <= 16
    return len(schemas)


@pytest.fixture(scope="module")
def real():
    found = []
    for number, (name, description, schema, calls) in enumerate(bfcl.tools()):
        arguments = Arguments.from_schema(schema)
        found.append((ToolInfo(f"{name}{number}", description, arguments.schema), arguments, calls))
    return found


@pytest.fixture(scope="module")
def catalog(real):
    return [info for info, _, _ in real] + [tool(Payment, "pay"), tool(Tree, "tree"), tool({}, "bare")]


@pytest.mark.parametrize(
    ("format", "sdk_type"),
    [
        ("openai", ChatCompletionFunctionToolParam),
        ("openai-responses", FunctionToolParam),
        ("anthropic", ToolParam),
    ],
)
def test_every_real_schema_fits_the_sdks_type(catalog, format, sdk_type):
    exported = definitions(format, catalog)
    kept = TypeAdapter(list[sdk_type]).validate_python(exported)
    assert [item.keys() for item in kept] == [item.keys() for item in exported]
    names = [item.get("function", item)["name"] for item in exported]
    assert names == [portable_name(info.name) for info in catalog]


def test_every_real_schema_fits_gemini_and_bedrock(catalog):
    [declared] = gemini.GenerateContentConfig(tools=definitions("gemini", catalog)).tools
    assert len(declared.function_declarations) == len(catalog)
    for function in declared.function_declarations:
        for node in nodes(function.parameters_json_schema):
            assert node.keys() <= SHARED | {"minimum", "maximum", "minItems", "maxItems"}
    shape = botocore.session.get_session().get_service_model("bedrock-runtime").shape_for("ToolConfiguration")
    validate_parameters({"tools": definitions("bedrock", catalog)}, shape)


def test_real_schemas_obey_the_strict_modes(catalog):
    strict = [item for item in definitions("openai-responses", catalog) if item["strict"]]
    for item in strict:
        check_strict(item["parameters"], openai=True)
    assert len(strict) > 0.95 * len(catalog)
    assert check_anthropic_request(definitions("anthropic", catalog)) == 20
    alone = [check_anthropic_request(definitions("anthropic", [info])) for info in catalog]
    assert sum(alone) > 0.95 * len(catalog)


def with_nulls(schema, value):
    if isinstance(value, list):
        return [with_nulls(schema["items"], item) for item in value]
    if isinstance(value, dict):
        return {name: with_nulls(sub, value.get(name)) for name, sub in schema["properties"].items()}
    return value


def test_what_a_strict_model_sends_reads_as_the_call_it_stands_for(real):
    padded = 0
    for info, arguments, calls in real:
        [exported] = definitions("openai-responses", [info])
        for call in calls if exported["strict"] else ():
            try:
                canonical, value = arguments.read(json.dumps(call).encode())
            except InvalidArguments:
                continue  # a few of the answers contradict their schema
            sent = with_nulls(info.schema, value)
            Draft202012Validator(exported["parameters"]).validate(sent)
            assert arguments.read(json.dumps(sent).encode())[0] == canonical
            padded += sent != value
    assert padded > 100


def test_nulls_stand_in_through_unions_and_references():
    [exported] = definitions("openai-responses", [tool(Payment)])
    sent = dict.fromkeys(Payment.model_fields) | {"amount": 5, "method": {"kind": "card", "label": None}}
    Draft202012Validator(exported["parameters"]).validate(sent)
    assert not Draft202012Validator(exported["parameters"]).is_valid(sent | {"method": {"kind": None}})
    value = Arguments.from_model(Payment).read(json.dumps(sent).encode())[1]
    assert value == Payment(amount=5, method=Card(kind="card"))


def test_what_a_mode_cannot_take_moves_into_the_description():
    openai = definitions("openai-responses", [tool(Payment)])[0]["parameters"]["properties"]
    assert openai["amount"] == {"type": "integer", "minimum": 1, "description": "In cents."}
    assert openai["note"] == {"type": ["string", "null"], "description": '(default: "", maxLength: 20)'}
    anthropic = definitions("anthropic", [tool(Payment)])[0]["input_schema"]["properties"]
    assert anthropic["amount"] == {"type": "integer", "description": "In cents. (minimum: 1)"}


def deep(levels):
    return obj(a=deep(levels - 1)) if levels else INT


@pytest.mark.parametrize(
    ("schema", "openai", "anthropic"),
    [
        (Tree, True, False),
        (obj(a={"type": "object"}), False, False),
        (obj(a={}), False, False),
        (obj(a={"allOf": [obj(b=INT), obj(c=INT)]}), False, False),
        (obj(a={"type": ["string", "null"]}), False, True),
        (obj(a={"enum": list(range(1001))}), False, True),
        (obj(**{f"f{n}": INT for n in range(25)}), True, False),
        (obj(**{f"f{n}": {"type": ["string", "integer"]} for n in range(17)}), True, False),
        (deep(10), True, True),
        (deep(11), False, True),
    ],
)
def test_a_tool_is_strict_only_where_it_fits(schema, openai, anthropic):
    assert definitions("openai", [tool(schema)])[0]["function"]["strict"] is openai
    assert definitions("anthropic", [tool(schema)])[0].get("strict", False) is anthropic


def test_writes_get_anthropics_strict_places_first():
    tools = [tool({}, f"read{n}") for n in range(25)] + [tool({}, "write", effect="write")]
    strict = [item["name"] for item in definitions("anthropic", tools) if item.get("strict")]
    assert strict == [f"read{n}" for n in range(19)] + ["write"]


def test_a_composed_root_becomes_one_object():
    schema = {"allOf": [obj(id=INT) | {"required": ["id"]}], "oneOf": [obj(a=INT), obj(b={"type": "array"})]}
    exported = definitions("anthropic", [tool(schema)])[0]["input_schema"]
    assert exported["properties"] == {"id": INT, "a": INT, "b": {"type": "array", "items": {}}}
    assert exported["required"] == ["id"]
    assert not exported.keys() & {"allOf", "oneOf"}
    assert "oneOf" in exported["description"]


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_leaves_the_catalog_alone(format):
    info = tool(Payment)
    definitions(format, [info])
    assert info == tool(Payment)
    assert definitions(format, []) == []


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(ValueError, match="openai, openai-responses, anthropic, gemini, bedrock"):
        definitions("claude", [])


def test_names_stay_or_map_apart():
    staying = ["a_b", "a-b", "_1", "x" * 64]
    mapped = ["a.b", "a..b", "a._b", "a_.b", "1", "-", ".", "x" * 65, "x" * 127 + "a", "x" * 127 + "b"]
    assert [portable_name(name) for name in staying] == staying
    names = {portable_name(name) for name in staying + mapped}
    assert len(names) == len(staying + mapped)
    assert all(PORTABLE.fullmatch(name) for name in names)


def test_a_tool_named_like_anothers_mapped_name_is_refused():
    with pytest.raises(ValueError, match="share a name"):
        definitions("openai", [tool({}, "a.b"), tool({}, portable_name("a.b"))])


def test_no_sdk_and_no_executor_is_imported():
    code = "import sys, toolbus.providers; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not set(loaded.split()) & {"openai", "anthropic", "google.genai", "botocore", "toolbus_executor"}


class Contact(BaseModel):
    phone: str | None = None


@pytest.mark.parametrize(("effect", "strict"), [("read", True), ("write", False)])
def test_a_write_leaves_the_model_a_way_to_say_nothing_of_a_nullable_field(effect, strict):
    [form] = definitions("openai-responses", [tool(Contact, effect=effect)])
    assert (form["strict"], "phone" in form["parameters"].get("required", ())) == (strict, strict)
