"""What `mcp-gateway login` and `logout` do."""

import asyncio
import sys
import time
import webbrowser
from contextlib import suppress
from typing import Any

from yarl import URL

from gateway.auth.oauth_server.issuing import DEVICE_GRANT
from gateway.base.escaping import visible
from gateway.cli.access import GatewayAccess
from gateway.cli.api_client import base_url, run
from gateway.cli.failures import one_line_errors
from gateway.cli.oauth_client import login_from, post_form
from gateway.cli.output import print_json
from gateway.cli.saved_logins import changing_logins
from gateway.http.errors import HttpError
from gateway.settings.section import is_protected

_ENDINGS = {
    "access_denied": "the sign-in was denied",
    "expired_token": "the code has expired; run this again",
}


def run_login(access: GatewayAccess, open_browser: bool, as_json: bool) -> None:
    with one_line_errors():
        base = base_url(access)
        with suppress(ValueError):
            if not is_protected(URL(base)):
                sys.exit("error: --url: must be https://, unless the gateway is on this machine")
        login = login_from(asyncio.run(_tokens(base, open_browser)))
        with changing_logins() as logins:
            earlier, logins[base] = logins.pop(base, None), login
        if earlier is not None:
            with suppress(HttpError):
                asyncio.run(post_form(base, "revoke", token=earlier.refresh_token))
    who = run(GatewayAccess(None, base, None), lambda client: client.call("GET /v1/whoami"))
    if as_json:
        print_json(who)
    else:
        roles = ", ".join(who["roles"]) or "none"
        print(visible(f"Signed in to {base} as {who['id']}. Roles: {roles}"))
    if access.key:
        print(
            "warning: other commands use MCP_GATEWAY_KEY instead, for as long as it is set", file=sys.stderr
        )


def run_logout(access: GatewayAccess) -> None:
    with one_line_errors():
        base = base_url(access)
        with changing_logins() as logins:
            login = logins.pop(base, None)
        if login is None:
            sys.exit(f"error: you are not signed in to {base}")
        try:
            asyncio.run(post_form(base, "revoke", token=login.refresh_token))
        except HttpError as error:
            sys.exit(f"error: the tokens are deleted here, but not revoked: {visible(str(error))}")
    print(f"Signed out of {base}.")


async def _tokens(base: str, open_browser: bool) -> dict[str, Any]:
    """RFC 8628."""
    started = await post_form(base, "device")
    page, deadline = started["verification_uri_complete"], time.monotonic() + started["expires_in"]
    print(
        visible(f"Open {page}"),
        visible(f"and check that it shows {started['user_code']}."),
        sep="\n",
        file=sys.stderr,
    )
    if open_browser and sys.stderr.isatty() and page.startswith(f"{base}/"):
        webbrowser.open(page)
    while True:
        await asyncio.sleep(started["interval"])
        try:
            return await post_form(base, "token", grant_type=DEVICE_GRANT, device_code=started["device_code"])
        except HttpError as error:
            is_waiting = error.code == "authorization_pending" or error.status >= 500
            if not is_waiting or time.monotonic() > deadline:
                raise HttpError(error.status, error.code, _ENDINGS.get(error.code, str(error))) from None
