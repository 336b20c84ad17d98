"""The pages on which a person lets a client in. No REST route does that."""

from aiohttp import web
from yarl import URL

from gateway.auth.identities import Identities
from gateway.auth.oauth_server.clients import is_document
from gateway.auth.oauth_server.consents import Consents
from gateway.auth.oauth_server.redirects import destination_of, is_listed, is_local
from gateway.auth.oauth_server.requests import ClientRequest, OAuthError
from gateway.auth.people import People
from gateway.base.errors import NotFound, RequestError
from gateway.console.browser import FORM_MAY_LEAVE, Browser
from gateway.console.sessions import ConsoleSession, ConsoleSessions
from gateway.http.errors import as_http_error


class ConsentPages:
    def __init__(
        self,
        browser: Browser,
        sessions: ConsoleSessions,
        consents: Consents,
        people: People,
        identities: Identities,
    ) -> None:
        self._browser = browser
        self._sessions = sessions
        self._consents = consents
        self._people = people
        self._identities = identities

    async def authorize(self, request: web.Request) -> web.Response:
        """The authorization endpoint. A valid request goes on to where the session's cookie is sent."""
        self._consents.require_enabled()
        sent = None
        try:
            sent = ClientRequest.parse(request.rel_url.raw_query_string)
            asked = await self._consents.authorization(sent)
        except RequestError as error:
            return await self._refused(error, sent)
        return self._browser.send_to(f"{self._browser.url}/authorize?{asked.query}")

    async def to_device_page(self, request: web.Request) -> web.Response:
        self._consents.require_enabled()
        query = {"user_code": code[:40]} if (code := request.query.get("user_code")) else {}
        return self._browser.send_to(str(URL(f"{self._browser.url}/device").with_query(query)))

    async def client(self, request: web.Request, session: ConsoleSession) -> web.Response:
        self._consents.require_enabled()
        person = session.principal
        asked = await self._consents.authorization(ClientRequest.parse(request.rel_url.raw_query_string))
        here = f"/authorize?{asked.query}"
        if not await self._consents.is_confirmed(person):
            await self._sessions.end(session.cookie)
            return self._browser.send_to(here)
        if request.method == "POST":
            if await self._is_allowed(request, session):
                return self._browser.send_to(await self._consents.allow(asked, person))
            refusal = self._consents.answer_url(asked.redirect_uri, asked.request, error="access_denied")
            return self._browser.send_to(refusal)
        response = await self._page(
            "consent",
            session,
            here,
            asked=asked,
            publisher=destination_of(asked.client.id) if is_document(asked.client.id) else None,
            destination=destination_of(asked.redirect_uri),
            is_local=is_local(asked.redirect_uri),
            resource=asked.resource or self._consents.resources.main,
            agent=await self._consents.agent_for(person, asked),
            groups=(await self._people.credentials(person.id)).groups,
        )
        response.headers.update(FORM_MAY_LEAVE)
        return response

    async def device(self, request: web.Request, session: ConsoleSession) -> web.Response:
        self._consents.require_enabled()
        typed = request.query.get("user_code", "").strip()[:40]
        here = str(URL("/device").with_query({"user_code": typed} if typed else {}))
        device = answer = refusal = None
        try:
            if request.method == "POST":
                allowed = await self._is_allowed(request, session)
                await self._consents.answer_device(typed, session.principal, allowed=allowed)
                answer = "allowed" if allowed else "denied"
            elif typed:
                device = await self._consents.waiting_device(typed)
        except NotFound as error:
            refusal = error
        values = {"typed": {"user_code": typed}, "device": device, "answer": answer, "refusal": refusal}
        return await self._page("device", session, here, 404 if refusal else 200, **values)

    async def _is_allowed(self, request: web.Request, session: ConsoleSession) -> bool:
        form = await self._browser.form(request)
        session.require_token(form)
        return form.get("do") == "allow"

    async def _refused(self, error: RequestError, sent: ClientRequest | None) -> web.Response:
        """Anyone can register an address, so the browser is sent only to one that the operator trusts."""
        back = None
        if isinstance(error, OAuthError) and error.redirect_uri and sent is not None:
            back = self._consents.answer_url(
                error.redirect_uri, sent, error=error.code, error_description=str(error)
            )
            if is_listed(error.redirect_uri, self._people.settings.oauth.allow_redirects):
                return self._browser.send_to(back)
        fault = as_http_error(error)
        destination = back and destination_of(back)
        return await self._browser.page(
            "refused_client", fault.status, fault=fault, back=back, destination=destination
        )

    async def _page(
        self, template: str, session: ConsoleSession, here: str, status: int = 200, /, **values: object
    ) -> web.Response:
        person = session.principal
        shared = {"signed_in": person, "people": await self._identities.among([person.id]), "here": here}
        return await self._browser.page(template, status, token=session.form_token, **shared, **values)
