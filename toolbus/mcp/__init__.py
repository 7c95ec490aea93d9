"""A session's tools as an MCP server. Its modules need the `mcp` extra."""
