"""The configuration files of MCP clients: read by `init --from`, and written by `connect`."""
