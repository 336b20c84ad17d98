apiVersion: v2
name: mcp-gateway
description: One authenticated, recorded URL in front of your MCP servers.
type: application
version: 0.1.0
kubeVersion: ">=1.25.0-0"
