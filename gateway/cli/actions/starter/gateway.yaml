# ${VAR}, ${VAR:-default} and ${file:PATH} expand inside values, and relative paths start at this file.
# `mcp-gateway schema` describes every key. After a change: mcp-gateway check

server:
  host: 127.0.0.1
  port: 3000
  # public_url: https://mcp.example.com   # where others reach it, if not on localhost

# Keys, approvals, memory and activity. The first start prints a user key and an agent key.
store: sqlite:///data/gateway.db

# People sign in from their own clients, whose agents get their groups and none of their roles.
auth:
  oauth: {enabled: true}
  personal_keys: {enabled: true}

# Requests to servers, identity providers and webhooks follow HTTPS_PROXY, HTTP_PROXY and NO_PROXY.
proxy: env

# Each server's tools appear at /mcp as <name>__<tool>.
# Under `pin: enforce`, one that is new or has changed waits for an admin: mcp-gateway tools changes
upstreams:
%(upstreams)s
# A held call gets its receipt before any client gives up, and only approvers' clients are told of it unasked.
approvals: {hold: 3s, wait: 20s, notify: approvers}

# Rules that allow or deny calls, or hold them for a person's approval.
%(policy)s
