"""A catalog entry and a result, as MCP has them."""

from mcp.types import CallToolResult, ContentBlock, TextContent, Tool, ToolAnnotations

from toolbus.results import Result
from toolbus_schemas.catalog import ToolInfo
from toolbus_schemas.codes import Code

from .repeats import TICKET, TICKET_SCHEMA

RESULT_META = "toolbus/result"
_HOW_TO_RESUME = "Once it is approved, make the same call again, and it runs."


def mcp_tool(tool: ToolInfo) -> Tool:
    reads = tool.effect == "read"
    schema = {**tool.schema, "type": "object"}
    if not reads:
        schema["properties"] = {**schema.get("properties", {}), TICKET: TICKET_SCHEMA}
    annotations = ToolAnnotations(
        read_only_hint=reads,
        # For MCP, only a tool that does nothing but add is not destructive. A reversible write may overwrite.
        destructive_hint=not reads,
        idempotent_hint=reads or tool.idempotent,
        open_world_hint=tool.effect == "external" or tool.untrusted,
    )
    return Tool(name=tool.name, description=tool.description, input_schema=schema, annotations=annotations)


def mcp_result(result: Result, notice: str = "") -> CallToolResult:
    if result.code == Code.APPROVAL_REQUIRED:
        notice = _HOW_TO_RESUME
    content: list[ContentBlock] = [TextContent(text=text) for text in (result.text, notice) if text]
    about = {
        "code": result.code.value,
        "effect": result.effect,
        "replayed": result.replayed,
        "callId": result.call_id,
    }
    if result.approval_id:
        about["approvalId"] = result.approval_id
    shaped = CallToolResult(content=content, is_error=not result.ok, _meta={RESULT_META: about})
    # Some hosts show a model only the structured form, which has room for neither a fence nor a notice.
    if isinstance(result.value, dict) and not (result.untrusted or notice):
        shaped.structured_content = result.value
    return shaped
