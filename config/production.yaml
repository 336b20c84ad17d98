# yaml-language-server: $schema=gateway.schema.json
#
# One replica among several, behind a proxy that ends TLS. Every replica gets this same file.
# docs/deployment.md explains the choices.

server:
  host: 0.0.0.0
  port: 3000
  public_url: ${PUBLIC_URL} # such as https://mcp.example.com
  workers: ${WORKERS:-1}
  drain: 25s # give the orchestrator's grace period 10 s more than this

# Set one of the two, such as STORE_URL=postgresql://gateway:password@db.internal/gateway
store: ${STORE_URL:-}${REDIS_URL:-}

# From the environment, so that a copy of the store is not enough to forge a handle. openssl rand -hex 32
secret: ${GATEWAY_SECRET}

auth:
  # For engineers to sign in from their own clients; docs/sign-in.md adds your identity provider.
  # oauth: {enabled: true}
  # personal_keys: {enabled: true}

  # With a token here no key is printed into the logs. Use it to mint keys: POST /v1/keys.
  tokens:
    - {name: ops, token: "${ADMIN_TOKEN}", principal: ops, roles: [admin]}

# A held call gets its receipt before any client gives up, and only approvers' clients are told of it unasked.
approvals: {hold: 3s, wait: 20s, notify: approvers}

upstreams:
  # Replace the demo with your own servers.
  shop: {command: mcp-gateway, args: [demo, shop], isolation: shared, pin: enforce}

  # billing:
  #   url: http://billing.internal:8000/mcp
  #   headers: {Authorization: "Bearer ${BILLING_TOKEN}"}
  #   pin: enforce # a new or changed tool waits for an admin
