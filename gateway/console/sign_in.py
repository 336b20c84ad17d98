"""The way in: by a key or token, or through an identity provider."""

import re

import msgspec
import structlog
from aiohttp import web

from gateway.auth.authenticator import Authenticator
from gateway.auth.grant import BadCredential
from gateway.auth.login import Flow, SplitIdentity, VerifiedLogin, authorization_url, login_providers, redeem
from gateway.base.clock import Clock
from gateway.base.errors import NotFound
from gateway.base.sealing import Sealer
from gateway.console.browser import SESSION_COOKIE, Browser
from gateway.console.sessions import ConsoleSessions
from gateway.outbound.oauth import ProviderError

log = structlog.get_logger()

FLOW_COOKIE = "mcp_gateway_login"
FLOW_SECONDS = 600
_PLACE = re.compile(r"(/[\w-]+)*(\?[!-~]{0,1500})?", re.ASCII)


def place_in(text: str | None) -> str:
    """Where to go afterwards, which can only be one of the console's pages."""
    return text if text and _PLACE.fullmatch(text) else ""


class SignIn:
    def __init__(
        self,
        browser: Browser,
        sessions: ConsoleSessions,
        authenticator: Authenticator,
        sealer: Sealer,
        clock: Clock,
    ) -> None:
        self._browser = browser
        self._sessions = sessions
        self._authenticator = authenticator
        self._sealer = sealer
        self._clock = clock
        self._callback = f"{browser.url}/callback"

    async def show(self, request: web.Request) -> web.Response:
        then = place_in(request.query.get("next"))
        if await self._sessions.find(request.cookies.get(SESSION_COOKIE, "")):
            return self._browser.send_to(then)
        undone = "Your session had ended, so that was not done. Sign in, and do it again."
        return await self._page(then, error=undone if "undone" in request.query else None)

    async def with_key(self, request: web.Request) -> web.Response:
        form = await self._browser.form(request)
        then = place_in(form.get("next"))
        try:
            return await self._admit(request, form.get("key", "").strip(), then)
        except BadCredential as error:
            log.info("console sign-in refused", reason=str(error))
            return await self._page(then, 401, "That is not a user's valid key or token.")

    async def to_provider(self, request: web.Request) -> web.Response:
        flow = Flow(request.match_info["name"], place_in(request.query.get("next")))
        try:
            url = await authorization_url(self._authenticator, flow, self._callback)
        except BadCredential:
            raise NotFound("There is no such identity provider") from None
        response = self._browser.send_to(url)
        sealed = self._sealer.seal(msgspec.json.encode(flow).decode(), ("login",), FLOW_SECONDS)
        self._browser.set_cookie(response, FLOW_COOKIE, sealed, FLOW_SECONDS)
        return response

    async def from_provider(self, request: web.Request) -> web.Response:
        opened = self._sealer.open(request.cookies.get(FLOW_COOKIE, ""), ("login",))
        if opened is None:
            return await self._page("", 401, "That sign-in took too long, or began in another browser.")
        flow = msgspec.json.decode(opened, type=Flow)
        try:
            verified = await redeem(
                self._authenticator, flow, self._callback, request.query, self._clock.now()
            )
            response = await self._admit(request, verified, flow.then)
        except (BadCredential, ProviderError) as error:
            log.warning("console sign-in failed", issuer=flow.name, reason=str(error))
            why = (
                f"{error} for this issuer"
                if isinstance(error, SplitIdentity)
                else "The gateway's log says why"
            )
            response = await self._page(flow.then, 401, f"That sign-in failed. {why}.")
        self._browser.set_cookie(response, FLOW_COOKIE, "", 0)
        return response

    async def _admit(self, request: web.Request, proof: str | VerifiedLogin, then: str) -> web.Response:
        session = await self._sessions.start(proof)
        if earlier := request.cookies.get(SESSION_COOKIE):
            await self._sessions.end(earlier)
        log.info("console sign-in", principal=session.principal.id, by=session.principal.credential)
        response = self._browser.send_to(then)
        self._browser.set_cookie(response, SESSION_COOKIE, session.cookie)
        return response

    async def _page(self, then: str, status: int = 200, error: str | None = None) -> web.Response:
        # The links to providers are absolute, so that the flow's cookie is set where the callback will be.
        issuers, url = list(login_providers(self._authenticator)), self._browser.url
        return await self._browser.page("sign_in", status, then=then, error=error, issuers=issuers, url=url)
