# Two gateways behind a round-robin proxy at http://localhost:3000, on a persistent Redis.
#
#   export ADMIN_TOKEN=$(openssl rand -hex 24) GATEWAY_SECRET=$(openssl rand -hex 32) REDIS_PASSWORD=$(openssl rand -hex 16)
#   docker compose -f config/compose.yaml up --build

name: mcp-gateway

x-gateway: &gateway
  build: ..
  init: true # reaps what stdio servers leave behind
  restart: unless-stopped
  stop_grace_period: 35s
  environment:
    PUBLIC_URL: ${PUBLIC_URL:-http://localhost:3000}
    REDIS_URL: redis://:${REDIS_PASSWORD:?}@redis:6379/0
    GATEWAY_SECRET: ${GATEWAY_SECRET:?}
    ADMIN_TOKEN: ${ADMIN_TOKEN:?}
  volumes:
    - ./production.yaml:/etc/gateway/gateway.yaml:ro
  depends_on:
    redis: {condition: service_healthy}

services:
  gateway-a: *gateway
  gateway-b: *gateway

  proxy:
    image: nginx:stable-alpine
    restart: unless-stopped
    ports: ["127.0.0.1:3000:8080"]
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
    depends_on:
      gateway-a: {condition: service_healthy, restart: true}
      gateway-b: {condition: service_healthy, restart: true}

  redis:
    image: redis:7-alpine
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD:?}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30

volumes:
  redis:
