"""MCP Gateway: one URL in front of a team's MCP servers."""

__version__ = "0.1.0"
