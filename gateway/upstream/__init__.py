"""Makes every MCP server, of either era and on any transport, take modern calls."""
