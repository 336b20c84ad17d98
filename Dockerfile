# docker build .                   the gateway alone
# docker build --target stdio .    with Node and uv too, for servers that run by npx or uvx

FROM python:3.13-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY gateway gateway
RUN python -m venv /opt/gateway && /opt/gateway/bin/pip install --no-cache-dir ".[otel,postgres,slack]"

FROM python:3.13-slim AS gateway
RUN useradd --system --uid 10001 --create-home --home-dir /var/lib/gateway gateway
COPY --from=build /opt/gateway /opt/gateway
COPY config/production.yaml /etc/gateway/gateway.yaml
ENV PATH=/opt/gateway/bin:$PATH
USER 10001
WORKDIR /var/lib/gateway
EXPOSE 3000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s \
    CMD ["python", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 3000, timeout=4); c.request('GET', '/ready'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["mcp-gateway"]
CMD ["serve", "--config", "/etc/gateway/gateway.yaml"]

FROM node:24-slim AS node

FROM gateway AS stdio
USER root
COPY --from=node /usr/local/bin/node /usr/local/bin/
COPY --from=node /usr/local/lib/node_modules/npm /usr/local/lib/node_modules/npm
RUN ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm \
    && ln -s ../lib/node_modules/npm/bin/npx-cli.js /usr/local/bin/npx \
    && /usr/local/bin/pip install --no-cache-dir uv \
    && npx --version && uvx --version
USER 10001

# The last stage is what a plain build gives.
FROM gateway
