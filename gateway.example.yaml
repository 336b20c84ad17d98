# yaml-language-server: $schema=config/gateway.schema.json
#
# Only `upstreams` is required. docs/configuration.md lists every key.
# ${VAR}, ${VAR:-default} and ${file:PATH} expand inside values; relative paths start at this file.

server:
  port: ${PORT:-3000}

# Keys, sessions and activity. Delete its files to start again with new keys.
store: sqlite:///data/example.db

auth:
  # Give a client only the URL. It opens the browser, where you sign in and allow it.
  oauth: {enabled: true}
  personal_keys: {enabled: true}
  # With no token here, the first start prints a user key and an agent key.
  # tokens:
  #   - {name: ops, token: "${OPS_TOKEN}", principal: ops, roles: [admin]}

# Each server's tools appear at /mcp as <name>__<tool>, and at /mcp/<name> under their own names.
# The gateway finds out which protocol era each one speaks.
upstreams:
  shop: # speaks only the stateless revision, 2026-07-28
    command: mcp-gateway
    args: [demo, shop]
    isolation: shared # one process, so that everyone sees the same orders

  calendar: # speaks only the older, sessioned revisions; principals get processes of their own
    command: mcp-gateway
    args: [demo, calendar]

  # files:
  #   command: npx
  #   args: [-y, "@modelcontextprotocol/server-filesystem", /srv/docs]

  # billing:
  #   url: https://billing.example.com/mcp
  #   headers: {Authorization: "Bearer ${BILLING_TOKEN}"}

  # wiki: # each person signs in there, with their own account
  #   url: https://wiki.example.com/mcp
  #   connect: {oauth: {}}

# Refunds over 100 wait for a person, and so does an email once the caller has read a customer's
# details and the public reviews. policies/ has more to start from.
policy:
  files: [policies/exposure.yaml, policies/demo-shop.yaml]

# A held call gets its receipt before any client gives up, and only approvers' clients are told of it unasked.
approvals: {hold: 3s, wait: 20s, notify: approvers}

# Given to every model that connects, before the servers' own instructions.
instructions: These are demo servers; nothing you do here is real.
