"""Sends a browser to an upstream's authorization server, and takes it back. No REST route does that."""

import secrets

from aiohttp import web

from gateway.base.errors import RequestError
from gateway.connections.flows import Flows
from gateway.console.browser import PATH, Browser
from gateway.console.pages.connections import named_in
from gateway.console.pages.page import FormResult
from gateway.console.sessions import ConsoleSession
from gateway.console.submissions import Act, Submissions
from gateway.http.throttle import Throttle


def start_again(request: web.Request) -> str:
    """A flow ends with its session, so this is where to go after signing in."""
    return f"/connect/{request.match_info['id']}?again=1"


class Connecting:
    def __init__(self, browser: Browser, flows: Flows, submissions: Submissions, throttle: Throttle) -> None:
        self._browser = browser
        self._flows = flows
        self._submissions = submissions
        self._throttle = throttle

    async def begin(self, request: web.Request, session: ConsoleSession) -> web.Response:
        session.require_token(form := await self._browser.form(request))
        if self._browser.is_elsewhere(request):  # it would come back to where it has no session
            return self._browser.send_to(self._browser.url + start_again(request))
        person, name = session.principal, request.match_info["id"]
        try:
            async with self._throttle.listing(person.id):
                return self._browser.send_to(
                    await self._flows.begin(person, session.cookie, name, named_in(form))
                )
        except RequestError as error:
            notice = _failure(error)

        async def failed() -> FormResult:
            return notice

        return await self._back(session, name, {"once": secrets.token_hex(8)}, failed)

    async def finish(self, request: web.Request, session: ConsoleSession) -> web.Response:
        """The browser is sent on either way, so that the code stays out of its address bar."""
        person, name, answer = session.principal, request.match_info["id"], dict(request.query)

        async def connect() -> FormResult:
            try:
                whose = (await self._flows.finish(person, session.cookie, name, answer)).principal
            except RequestError as error:
                return _failure(error)
            named = "" if whose == person.id else f" for {whose or 'everyone'}"
            return FormResult(f"{name} is connected{named}.")

        return await self._back(session, name, answer, connect)

    async def _back(self, session: ConsoleSession, name: str, sent: dict[str, str], act: Act) -> web.Response:
        done = await self._submissions.once(session, f"{PATH}/connect/{name}", sent, act)
        return self._browser.send_to(f"/connect/{name}?done={done}")


def _failure(error: RequestError) -> FormResult:
    return FormResult(f"{error}.", "bad")
