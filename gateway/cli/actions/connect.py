"""What `mcp-gateway connect` does."""

import asyncio
import os
import sys
from pathlib import Path

import aiohttp
import msgspec

from gateway.base.escaping import visible
from gateway.cli.access import DEFAULT_CONFIG, DEFAULT_URL
from gateway.cli.failures import one_line_errors
from gateway.cli.mcp_clients.snippets import ClientName, snippet_for
from gateway.cli.output import print_json
from gateway.http.oauth import WELL_KNOWN
from gateway.outbound.oauth import Metadata
from gateway.settings.document import Invalid
from gateway.settings.loader import load_oauth, load_server, load_toolsets
from gateway.settings.model import UPSTREAM_NAME
from gateway.settings.section import web_url

WAIT_SECONDS = 3


def run_connect(
    client: ClientName,
    upstream: str | None,
    toolset: str | None,
    oauth: bool | None,
    config: Path | None,
    url: str | None,
    as_json: bool,
) -> None:
    may_be_another = url is not None and config is None  # than the one whose file is in this folder
    config = config or (DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else None)
    with one_line_errors():
        server = load_server(config, os.environ) if config else None
        if oauth is None and config is not None:
            oauth = load_oauth(config, os.environ).enabled or (None if may_be_another else False)
        toolsets = load_toolsets(config, os.environ) if config and toolset and url is None else None
    if toolset is not None and upstream is not None:
        sys.exit("error: give --toolset or --upstream, not both")
    if toolset is not None and not (
        UPSTREAM_NAME.fullmatch(toolset) and (toolsets is None or toolset in toolsets)
    ):
        known = f", which has: {visible(', '.join(toolsets)) or 'none'}" if toolsets is not None else ""
        sys.exit(f"error: --toolset: give a name from `toolsets`{known}")
    base, path = (server.base_url, server.path) if server else (DEFAULT_URL, "/mcp")
    if upstream is not None and not UPSTREAM_NAME.fullmatch(upstream):
        sys.exit("error: --upstream: give a name from `upstreams`")
    try:
        given = web_url(url or base)
    except Invalid as error:
        sys.exit(f"error: --url: {error}")
    base = f"{given.origin()}{given.raw_path.rstrip('/').removesuffix(path)}"
    if oauth is None and url is not None and (issuer := asyncio.run(_issuer_at(base))):
        oauth, base = True, issuer  # a client signs in only at the gateway's public URL
    name = upstream or toolset
    endpoint = base + path + (f"/{name}" if name else "")
    snippet = snippet_for(client, name or "gateway", endpoint, oauth=bool(oauth))
    if as_json:
        print_json({"client": client, "url": endpoint, **snippet._asdict()})
        return
    print(f"Add this to {snippet.file}, in place of the servers that the gateway now has:\n", file=sys.stderr)
    print(snippet.text, flush=True)
    print(f"\n{snippet.then}", file=sys.stderr)


async def _issuer_at(base: str) -> str | None:
    """None unless it signs clients in."""
    try:
        timeout = aiohttp.ClientTimeout(WAIT_SECONDS)
        async with aiohttp.request(
            "GET", base + WELL_KNOWN, allow_redirects=False, timeout=timeout
        ) as response:
            if response.status != 200:
                return None
            return str(web_url(msgspec.json.decode(await response.read(), type=Metadata).issuer)).rstrip("/")
    except (aiohttp.ClientError, OSError, ValueError, Invalid):
        print(f"warning: {base} does not answer; if it signs clients in, add --oauth", file=sys.stderr)
        return None
