"""A catalog as each provider's `tools=`."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import orjson

from toolbus_schemas.catalog import ToolInfo

from .memo import per_tool
from .names import check_distinct, portable_name
from .schemas import for_gemini, loose
from .strict import ANTHROPIC, OPENAI, OPENAI_WRITE, strict

Definitions = list[dict[str, Any]]

_loose = per_tool(lambda tool: loose(tool.schema))
_for_anthropic = per_tool(lambda tool: strict(tool.schema, ANTHROPIC))
_for_gemini = per_tool(lambda tool: for_gemini(tool.schema))


def _heading(tool: ToolInfo) -> dict[str, Any]:
    described = {"description": tool.description} if tool.description else {}
    return {"name": portable_name(tool.name), **described}


@per_tool
def _openai_function(tool: ToolInfo) -> dict[str, Any]:
    found = strict(tool.schema, OPENAI if tool.effect == "read" else OPENAI_WRITE)
    return {**_heading(tool), "parameters": found[0] if found else _loose(tool), "strict": bool(found)}


def _openai(tools: Sequence[ToolInfo]) -> Definitions:
    return [{"type": "function", "function": _openai_function(tool)} for tool in tools]


def _openai_responses(tools: Sequence[ToolInfo]) -> Definitions:
    return [{"type": "function", **_openai_function(tool)} for tool in tools]


def _anthropic(tools: Sequence[ToolInfo]) -> Definitions:
    forms: dict[str, dict[str, Any]] = {}
    used: Counter[str] = Counter()
    # Only so many tools of a request can be strict. Writes have the first claim.
    for tool in sorted(tools, key=lambda tool: tool.effect == "read"):
        found = _for_anthropic(tool)
        if found and ANTHROPIC.allows(used + found[1]):
            used += found[1]
            forms[tool.name] = {"input_schema": found[0], "strict": True}
        else:
            forms[tool.name] = {"input_schema": _loose(tool)}
    return [_heading(tool) | forms[tool.name] for tool in tools]


def _gemini(tools: Sequence[ToolInfo]) -> Definitions:
    declarations = [{**_heading(tool), "parametersJsonSchema": _for_gemini(tool)} for tool in tools]
    return [{"functionDeclarations": declarations}] if tools else []


def _bedrock(tools: Sequence[ToolInfo]) -> Definitions:
    # Never strict: only some of Bedrock's models take the flag, and the model is not known here.
    return [{"toolSpec": {**_heading(tool), "inputSchema": {"json": _loose(tool)}}} for tool in tools]


_EXPORTS: dict[str, Callable[[Sequence[ToolInfo]], Definitions]] = {
    "openai": _openai,
    "openai-responses": _openai_responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "bedrock": _bedrock,
}
FORMATS = tuple(_EXPORTS)


def definitions(format: str, tools: Sequence[ToolInfo]) -> Definitions:
    """Ready to pass as that SDK's `tools=`; for Bedrock, as the `tools` of `toolConfig`."""
    copy: Definitions = orjson.loads(definitions_json(format, tools))  # some SDKs edit schemas in place
    return copy


def definitions_json(format: str, tools: Sequence[ToolInfo]) -> bytes:
    if format not in _EXPORTS:
        raise ValueError(f"Unknown format {format!r}. The formats are: {', '.join(FORMATS)}.")
    check_distinct(tool.name for tool in tools)
    return orjson.dumps(_EXPORTS[format](tools))
