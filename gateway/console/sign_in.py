"""The way in: by a key or token, or through an identity provider."""

import re
from collections.abc import Mapping

import msgspec
import structlog
from aiohttp import web

from gateway.auth.access import BadCredential, Disabled
from gateway.auth.authenticator import Authenticator
from gateway.auth.keys import digest
from gateway.auth.login import (
    Flow,
    ProviderToken,
    SplitIdentity,
    VerifiedLogin,
    authorization_url,
    login_providers,
    redeem,
)
from gateway.auth.oauth_server.consents import MAX_QUERY_LENGTH
from gateway.auth.provider_tokens import ProviderTokens
from gateway.base.clock import Clock
from gateway.base.errors import NotFound
from gateway.base.sealing import Sealer
from gateway.console.browser import SESSION_COOKIE, Browser
from gateway.console.sessions import ConsoleSessions
from gateway.http.errors import HttpError
from gateway.outbound.oauth import ProviderError

log = structlog.get_logger()

FLOW_COOKIE = "mcp_gateway_login_"  # starts the name of one for each sign-in, since several tabs may have one
FLOW_SECONDS = 600
MAX_FLOW_BYTES = 5000  # of them all; servers and proxies refuse a header of about 8 KB
_NOT_TYPED = ("token", "once", "do", "id", "pasted")
_PLACE = re.compile(rf"(/[\w-]+)*(\?[!-~]{{0,{MAX_QUERY_LENGTH}}})?", re.ASCII)


def place_in(text: str | None) -> str:
    """Where to go afterwards, which can only be one of the console's pages."""
    return text if text and _PLACE.fullmatch(text) else ""


def provider_fault(error: ProviderError) -> HttpError:
    return HttpError(
        503, "identity_provider_unavailable", f"The identity provider {error}. Try again shortly"
    )


class SignIn:
    def __init__(
        self,
        browser: Browser,
        sessions: ConsoleSessions,
        authenticator: Authenticator,
        provider_tokens: ProviderTokens,
        sealer: Sealer,
        clock: Clock,
    ) -> None:
        self._browser = browser
        self._sessions = sessions
        self._authenticator = authenticator
        self._provider_tokens = provider_tokens
        self._sealer = sealer
        self._clock = clock
        self._callback = f"{browser.url}/callback"

    async def show(self, request: web.Request) -> web.Response:
        then = place_in(request.query.get("next"))
        if await self._sessions.find(request.cookies.get(SESSION_COOKIE, "")):
            return self._browser.send_to(then)
        return await self._page(then)

    async def after_lost_form(self, then: str, form: Mapping[str, str]) -> web.Response:
        """The page's script puts what was typed back after the sign-in. Without scripts, it is shown here."""
        typed = {name: value for name, value in form.items() if name not in _NOT_TYPED}
        refusal = _refusal("Your session had ended, so that was not done. Sign in, and do it again")
        return await self._page(place_in(then), refusal, typed)

    async def with_key(self, request: web.Request) -> web.Response:
        form = await self._browser.form(request)
        then = place_in(form.get("next"))
        try:
            return await self._admit(request, form.get("key", "").strip(), then)
        except BadCredential as error:
            log.info("console sign-in refused", reason=str(error))
            if isinstance(error, Disabled):
                return await self._page(then, _failure(error))
            return await self._page(then, _refusal("That is not a user's valid key or token"))
        except ProviderError as error:
            return await self._page(then, provider_fault(error))

    async def to_provider(self, request: web.Request) -> web.Response:
        flow = Flow(request.match_info["name"], place_in(request.query.get("next")))
        try:
            url = await authorization_url(self._authenticator, flow, self._callback)
        except BadCredential:
            raise NotFound("There is no such identity provider") from None
        except ProviderError as error:
            return await self._page(flow.then, provider_fault(error))
        response = self._browser.send_to(url)
        sealed = self._sealer.seal(msgspec.json.encode(flow).decode(), ("login",), FLOW_SECONDS)
        self._browser.set_cookie(response, _flow_cookie(flow.state), sealed, FLOW_SECONDS)
        size = len(sealed)
        for name, earlier in reversed(list(request.cookies.items())):  # a browser sends the oldest first
            if name.startswith(FLOW_COOKIE) and (size := size + len(name) + len(earlier)) > MAX_FLOW_BYTES:
                self._browser.set_cookie(response, name, "", 0)
        return response

    async def from_provider(self, request: web.Request) -> web.Response:
        cookie = _flow_cookie(request.query.get("state", ""))
        opened = self._sealer.open(request.cookies.get(cookie, ""), ("login",))
        if opened is None:
            return await self._page("", _refusal("That sign-in took too long, or began in another browser"))
        flow = msgspec.json.decode(opened, type=Flow)
        try:
            verified, token = await redeem(
                self._authenticator, flow, self._callback, request.query, self._clock.now()
            )
            response = await self._admit(request, verified, flow.then, token)
        except (BadCredential, ProviderError) as error:
            log.warning("console sign-in failed", issuer=flow.name, reason=str(error))
            response = await self._page(flow.then, _failure(error))
        self._browser.set_cookie(response, cookie, "", 0)
        return response

    async def _admit(
        self, request: web.Request, proof: str | VerifiedLogin, then: str, token: ProviderToken | None = None
    ) -> web.Response:
        session = await self._sessions.start(proof)
        if isinstance(proof, VerifiedLogin) and self._authenticator.settings.oauth.enabled:
            await self._provider_tokens.keep(session.principal.id, token)
        if earlier := request.cookies.get(SESSION_COOKIE):
            await self._sessions.end(earlier)
        log.info("console sign-in", principal=session.principal.id, by=session.principal.credential)
        response = self._browser.send_to(then)
        self._browser.set_cookie(response, SESSION_COOKIE, session.cookie)
        return response

    async def _page(
        self, then: str, refusal: HttpError | None = None, typed: Mapping[str, str] | None = None
    ) -> web.Response:
        # The links to providers are absolute, so that the flow's cookie is set where the callback will be.
        providers = {"issuers": list(login_providers(self._authenticator)), "url": self._browser.url}
        status = refusal.status if refusal else 200
        return await self._browser.page(
            "sign_in", status, then=then, refusal=refusal, typed=typed, **providers
        )


def _flow_cookie(state: str) -> str:
    return FLOW_COOKIE + digest(state)[:16]


def _refusal(message: str) -> HttpError:
    return HttpError(401, "not_signed_in", message)


def _failure(error: BadCredential | ProviderError) -> HttpError:
    if isinstance(error, ProviderError) and (error.status or 500) >= 500:
        return provider_fault(error)
    if isinstance(error, Disabled):
        return HttpError(403, "disabled", "An admin has disabled your access")
    why = f"{error} for this issuer" if isinstance(error, SplitIdentity) else "The gateway's log says why"
    return _refusal(f"That sign-in failed. {why}")
