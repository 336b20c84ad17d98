# yaml-language-server: $schema=gateway.schema.json
#
# The permissive set, for developing a client or a server on your own machine:
#   scripts/run -c config/local-dev.yaml
# Any web page may call it with a key, and it logs every message. Do not deploy it.

server:
  port: ${PORT:-3000}
  cors: {allow_origins: ["*"]}
  debug: true

store: sqlite:///../data/local-dev.db

sessions:
  timeout: 60s # short, to see how a client copes with a lost session
  adopt_client_ids: true

approvals: {hold: 3s, wait: 20s, notify: approvers}

upstreams:
  shop: {command: mcp-gateway, args: [demo, shop], isolation: shared}
  calendar: {command: mcp-gateway, args: [demo, calendar]}
