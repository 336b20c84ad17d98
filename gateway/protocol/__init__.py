"""MCP as pure functions and data: no sockets, no clocks."""
