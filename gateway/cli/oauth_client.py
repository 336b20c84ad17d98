"""The command line as a client of the gateway's authorization server."""

import time
from typing import Any

import aiohttp
import msgspec

from gateway.auth.oauth_server.clients import COMMAND_LINE
from gateway.cli.saved_logins import SavedLogin, changing_logins, saved_logins
from gateway.http.errors import HttpError

WAIT_SECONDS = 30
MARGIN_SECONDS = 10  # of a token's life that a request may need


async def post_form(base: str, endpoint: str, **form: str) -> dict[str, Any]:
    """Raises HttpError, with the code of RFC 6749 if the gateway gave one."""
    try:
        async with aiohttp.request(
            "POST",
            f"{base}/oauth/{endpoint}",
            data={"client_id": COMMAND_LINE.id, **form},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(WAIT_SECONDS),
        ) as response:
            answer = msgspec.json.decode(await response.read(), type=dict[str, Any])
        if response.status == 200:
            return answer
        if isinstance(error := answer["error"], dict):
            raise HttpError(response.status, error["code"], error["message"])
        raise HttpError(response.status, error, answer["error_description"])
    except (aiohttp.ClientError, OSError) as error:
        raise unreachable(base, error) from None
    except (ValueError, KeyError):
        raise unreadable(base) from None


def login_from(tokens: dict[str, Any]) -> SavedLogin:
    return SavedLogin(tokens["access_token"], tokens["refresh_token"], time.time() + tokens["expires_in"])


async def access_token(base: str) -> str:
    """That of the saved login, refreshed if it is about to expire."""
    if (login := saved_logins().get(base)) is None or _is_stale(login):
        with changing_logins() as logins:
            if (login := logins.get(base)) and _is_stale(login):
                login = await _refreshed(base, login)
                logins.update({base: login} if login else {})
            if login is None:
                logins.pop(base, None)
    if login is None:
        raise login_ended(base)
    return login.access_token


def login_ended(base: str) -> HttpError:
    return HttpError(
        401, "invalid_credential", f"your sign-in has ended; run: mcp-gateway login --url {base}"
    )


def unreachable(base: str, error: Exception) -> HttpError:
    return HttpError(503, "unreachable", f"cannot reach {base} (--url): {str(error) or 'no answer in time'}")


def unreadable(base: str) -> HttpError:
    return HttpError(502, "unreadable", f"{base} does not answer like a gateway; check --url")


def _is_stale(login: SavedLogin) -> bool:
    return login.expires_at - MARGIN_SECONDS <= time.time()


async def _refreshed(base: str, login: SavedLogin) -> SavedLogin | None:
    try:
        return login_from(
            await post_form(base, "token", grant_type="refresh_token", refresh_token=login.refresh_token)
        )
    except HttpError as error:
        if error.code == "invalid_grant":
            return None
        raise
