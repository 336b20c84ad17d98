"""Serves the pages: the session, the form checks, the live stream, and errors as pages."""

import hmac
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from gateway.api.routes import ID_PATTERN, Api
from gateway.approvals.feed import Change, DecisionFeed
from gateway.base.clock import Clock
from gateway.base.errors import NotFound, RequestError
from gateway.console.browser import HEADERS, PATH, SESSION_COOKIE, Browser, forged
from gateway.console.export import FORMATS, export_activity
from gateway.console.pages import PAGES, ConsolePage, Visit
from gateway.console.sessions import ConsoleSession, ConsoleSessions
from gateway.console.sign_in import SignIn
from gateway.http.errors import HttpError, as_http_error
from gateway.http.reply import Reply
from gateway.http.throttle import Throttle
from gateway.outbound.oauth import ProviderError
from gateway.protocol.classify import Accepts
from gateway.store.contract import StoreError

RECHECK_SECONDS = 5.0  # between checks of a quiet stream's session
_STREAM_ONLY = Accepts(json=False, stream=True, names_stream=True)
_STATIC = Path(__file__).with_name("static")
SignedIn = Callable[[web.Request, ConsoleSession], Awaitable[web.StreamResponse]]


class Console:
    def __init__(
        self,
        browser: Browser,
        sessions: ConsoleSessions,
        api: Api,
        feed: DecisionFeed,
        throttle: Throttle,
        clock: Clock,
    ) -> None:
        self._browser = browser
        self._sessions = sessions
        self._api = api
        self._feed = feed
        self._throttle = throttle
        self._clock = clock
        self._pages = [page for page in PAGES if page.needs in api.routes]

    def routes(self, sign_in: SignIn) -> list[web.RouteDef]:
        files = "|".join(file.name for file in _STATIC.iterdir())
        handlers: list[tuple[str, str, Handler]] = [
            ("GET", f"/static/{{name:{files}}}", _static),
            ("GET", "/sign-in", sign_in.show),
            ("POST", "/sign-in", sign_in.with_key),
            ("GET", "/sign-in/{name}", sign_in.to_provider),
            ("GET", "/callback", sign_in.from_provider),
            ("POST", "/sign-out", self._signed_in(self._sign_out)),
            ("GET", "/changes", self._signed_in(self._changes)),
            ("GET", f"/activity/{{format:{'|'.join(FORMATS)}}}", self._signed_in(self._export)),
        ]
        for page in self._pages:
            path = page.path.replace("{id}", f"{{id:{ID_PATTERN}}}")
            handlers.append(("GET", path, self._signed_in(partial(self._show, page))))
            handlers.append(("POST", path, self._signed_in(partial(self._act, page))))
        handlers.append(("GET", "/{rest:.*}", self._elsewhere))
        return [web.route(method, PATH + path, self._as_page(each)) for method, path, each in handlers]

    def _as_page(self, handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            try:
                return await handler(request)
            except ProviderError as error:
                fault = HttpError(503, "identity_provider_unavailable", f"The identity provider {error}")
            except (RequestError, StoreError) as error:
                fault = as_http_error(error)
            return await self._browser.page("error", fault.status, fault=fault)

        return handle

    def _signed_in(self, handler: SignedIn) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            session = await self._sessions.find(request.cookies.get(SESSION_COOKIE, ""))
            if session is None:
                here = request.raw_path.removeprefix(PATH).removeprefix("/sign-out")
                query = {"next": re.sub(r"^/activity/\w+", "/activity", here)} if here else {}
                query |= {"undone": "1"} if request.method == "POST" and here else {}
                return self._browser.send_to(str(URL("/sign-in").with_query(query)))
            self._throttle.enter(session.principal.id)
            try:
                return await handler(request, session)
            finally:
                self._throttle.leave(session.principal.id)

        return handle

    async def _show(self, page: ConsolePage, request: web.Request, session: ConsoleSession) -> web.Response:
        visit = self._visit(request, session, {})
        done = page.actions.get(request.query.get("done", ""))
        own = request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"  # not someone's link
        return await self._render(page, visit, session, 200, notice=done.notice if done and own else None)

    async def _act(self, page: ConsolePage, request: web.Request, session: ConsoleSession) -> web.Response:
        visit = self._visit(request, session, form := await self._form(request, session))
        if (action := page.actions.get(form.get("do", ""))) is None:
            raise forged()
        try:
            answer = await visit.call(action.route, form.get("id", visit.id), action.body(form))
        except RequestError as error:
            return await self._render(page, visit, session, as_http_error(error).status, error=f"{error}.")
        if action.notice is None:
            return await self._render(page, self._visit(request, session, {}), session, 200, answer=answer)
        return self._browser.send_to(str(request.rel_url.update_query(done=form["do"])).removeprefix(PATH))

    async def _render(
        self, page: ConsolePage, visit: Visit, session: ConsoleSession, status: int, **told: object
    ) -> web.Response:
        sections = [each for each in self._pages if each.title and visit.may(each.needs)]
        shared = {"visit": visit, "token": session.form_token, "sections": sections, "page": page}
        try:
            async with self._throttle.listing(session.principal.id):
                values = await page.load(visit)
        except RequestError as error:
            fault = as_http_error(error)
            return await self._browser.page("error", fault.status, fault=fault, **shared)
        now = self._clock.moment()
        return await self._browser.page(page.template, status, now=now, **shared, **values, **told)

    def _visit(self, request: web.Request, session: ConsoleSession, form: dict[str, str]) -> Visit:
        query = {name: value.strip() for name, value in request.query.items() if name != "done"}
        return Visit(self._api, session.principal, request.match_info.get("id"), query, form)

    async def _form(self, request: web.Request, session: ConsoleSession) -> dict[str, str]:
        form = await self._browser.form(request)
        if not hmac.compare_digest(form.get("token", "").encode(), session.form_token.encode()):
            raise forged()
        return form

    async def _sign_out(self, request: web.Request, session: ConsoleSession) -> web.Response:
        await self._form(request, session)
        await self._sessions.end(session.cookie)
        response = self._browser.send_to("/sign-in")
        self._browser.set_cookie(response, SESSION_COOKIE, "", 0)
        return response

    async def _export(self, request: web.Request, session: ConsoleSession) -> web.StreamResponse:
        visit = self._visit(request, session, {})
        async with self._throttle.listing(session.principal.id):
            return await export_activity(request, visit, partial(self._is_current, session))

    async def _changes(self, request: web.Request, session: ConsoleSession) -> web.StreamResponse:
        """Says only that something has changed. The page then loads itself again, with all checks."""
        with (
            self._feed.watching(None) as due,
            self._throttle.reservation(session.principal.id) as reservation,
            Reply(request, _STREAM_ONLY, reservation, self._clock) as reply,
        ):

            def listener(change: Change) -> None:
                if change.decision.is_visible_to(session.principal):
                    due.set()

            with self._feed.listening(listener):
                reply.write(b"retry: 1000\ndata: open\n\n")
                while not self._feed.stopping and await self._is_current(session):
                    await self._clock.wait(due, RECHECK_SECONDS)
                    if due.is_set():
                        due.clear()
                        reply.write(b"data: changed\n\n")
            return await reply.finish("ended")

    async def _is_current(self, session: ConsoleSession) -> bool:
        try:
            return await self._sessions.find(session.cookie) == session
        except (StoreError, ProviderError):
            return False

    async def _elsewhere(self, request: web.Request) -> web.Response:
        if not request.match_info["rest"]:
            return self._browser.send_to("")
        raise NotFound("There is no such page")


async def _static(request: web.Request) -> web.FileResponse:
    return web.FileResponse(
        _STATIC / request.match_info["name"], headers=HEADERS | {"Cache-Control": "no-cache"}
    )
