"""Somebody else's MCP server. Its definitions and its log of writes are files in the given folder."""

import asyncio
import json
import os
import sys
from pathlib import Path

from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

SCHEMA = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
TOOLS = {
    name: {"description": f"{name} an issue.", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}
    for name in ("find", "create", "destroy")
}


def upstream(folder):
    async def list_tools(ctx, params):
        """One tool a page."""
        tools = [
            types.Tool(name=name, **tool) for name, tool in json.loads((folder / "tools").read_text()).items()
        ]
        at = int(params.cursor) if params and params.cursor else 0
        return types.ListToolsResult(tools=[tools[at]], next_cursor=str(at + 1) if tools[at + 1 :] else None)

    async def call_tool(ctx, params):
        title = params.arguments["title"]
        if title == "invalid":
            return said("Validation failed: bad title", is_error=True)
        if params.name != "find":
            with (folder / "writes").open("a") as log:
                print(title, file=log)
        if title == "die":
            os._exit(1)
        if title == "hang":
            while not (folder / "go on").exists():
                await asyncio.sleep(0.01)
        if title == "error":
            return said("The database went away", is_error=True)
        if title == "coded":
            return types.CallToolResult(content=[], structured_content={"code": 7}, is_error=True)
        if title == "hollow":
            return said("Only in words", structured_content={})
        if title == "pid":
            return types.CallToolResult(content=[], structured_content={"pid": os.getpid()})
        if title == "credentials":
            given = ctx.request.headers["authorization"] if ctx.request else os.environ["API_TOKEN"]
            return said(f"{given} {[name for name in os.environ if name.startswith('TOOLBUS')]}")
        if title == "poster":
            image = types.ImageContent(data="A" * 2**21, mime_type="image/png")
            return types.CallToolResult(content=[image])
        if title == "picture":
            return types.CallToolResult(content=[types.ImageContent(data="AAAA", mime_type="image/png")])
        return said(f"{params.name} {title}")

    return Server("upstream", on_list_tools=list_tools, on_call_tool=call_tool)


def said(text, **more):
    return types.CallToolResult(content=[types.TextContent(text=text)], **more)


async def main(folder):
    server = upstream(folder)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
