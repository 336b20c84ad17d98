"""Serves the pages: the session, the form checks, and errors as pages."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from gateway.api.routes import ID_PATTERN, Api
from gateway.auth.identities import Identities
from gateway.base.clock import Clock
from gateway.base.errors import NotFound, RequestError
from gateway.console.browser import FORM_MAY_LEAVE, HEADERS, PATH, SESSION_COOKIE, Browser, forged
from gateway.console.changes import ChangeStream
from gateway.console.connecting import Connecting, start_again
from gateway.console.consent import ConsentPages
from gateway.console.export import FORMATS, export
from gateway.console.names import principals_in
from gateway.console.pages import PAGES
from gateway.console.pages.page import ConsolePage, Values
from gateway.console.sessions import ConsoleSession, ConsoleSessions
from gateway.console.sign_in import SignIn, place_in, provider_fault
from gateway.console.submissions import Submissions
from gateway.console.visit import Visit
from gateway.http.errors import as_http_error
from gateway.http.throttle import Throttle
from gateway.outbound.oauth import ProviderError
from gateway.store.contract import StoreError

_STATIC = Path(__file__).with_name("static")
SignedIn = Callable[[web.Request, ConsoleSession], Awaitable[web.StreamResponse]]


class Console:
    def __init__(
        self,
        browser: Browser,
        sessions: ConsoleSessions,
        sign_in: SignIn,
        submissions: Submissions,
        api: Api,
        identities: Identities,
        throttle: Throttle,
        clock: Clock,
    ) -> None:
        self._browser = browser
        self._sessions = sessions
        self._sign_in = sign_in
        self._submissions = submissions
        self._api = api
        self._identities = identities
        self._throttle = throttle
        self._clock = clock
        self._pages = [page for page in PAGES if page.needs in api.routes]

    def routes(
        self, changes: ChangeStream, consent: ConsentPages, connecting: Connecting
    ) -> list[web.RouteDef]:
        files = "|".join(file.name for file in _STATIC.iterdir())
        handlers: list[tuple[str, str, Handler]] = [
            ("GET", f"/static/{{name:{files}}}", _static),
            ("GET", "/sign-in", self._sign_in.show),
            ("POST", "/sign-in", self._sign_in.with_key),
            ("GET", "/sign-in/{name}", self._sign_in.to_provider),
            ("GET", "/callback", self._sign_in.from_provider),
            ("POST", "/sign-out", self._signed_in(self._sign_out)),
            ("GET", "/changes", self._signed_in(changes.serve)),
        ]
        for method in ("GET", "POST"):
            handlers.append((method, "/authorize", self._signed_in(consent.client)))
            handlers.append((method, "/device", self._signed_in(consent.device)))
        connect = f"/connect/{{id:{ID_PATTERN}}}"
        handlers += [
            ("POST", f"{connect}/authorize", self._signed_in(connecting.begin, start_again)),
            ("GET", f"{connect}/callback", self._signed_in(connecting.finish, start_again)),
        ]
        for page in self._pages:
            path = page.path.replace("{id}", f"{{id:{ID_PATTERN}}}")
            handlers.append(("GET", path, self._signed_in(partial(self._show, page))))
            handlers.append(("POST", path, self._signed_in(partial(self._act, page))))
            if page.export is not None:
                as_file = f"{path}/{{format:{'|'.join(FORMATS)}}}"
                handlers.append(("GET", as_file, self._signed_in(partial(self._export, page))))
        handlers.append(("GET", "/{rest:.*}", self._elsewhere))
        return [
            *(web.route(method, PATH + path, self._as_page(each)) for method, path, each in handlers),
            web.get("/oauth/authorize", self._as_page(consent.authorize)),
            web.get("/oauth/device", self._as_page(consent.to_device_page)),
        ]

    def _as_page(self, handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            try:
                return await handler(request)
            except ProviderError as error:
                fault = provider_fault(error)
            except (RequestError, StoreError) as error:
                fault = as_http_error(error)
            return await self._browser.page("error", fault.status, fault=fault)

        return handle

    def _signed_in(self, handler: SignedIn, then: Callable[[web.Request], str] | None = None) -> Handler:
        """`then` is where to go after a sign-in, if not to the same place."""

        async def handle(request: web.Request) -> web.StreamResponse:
            session = await self._sessions.find(request.cookies.get(SESSION_COOKIE, ""))
            if session is None:
                return await self._to_sign_in(request, (then or _same_place)(request))
            self._throttle.enter(session.principal.id)
            try:
                return await handler(request, session)
            finally:
                self._throttle.leave(session.principal.id)

        return handle

    async def _to_sign_in(self, request: web.Request, here: str) -> web.Response:
        if request.method == "POST" and here:
            return await self._sign_in.after_lost_form(here, await self._browser.form(request))
        return self._browser.send_to(str(URL("/sign-in").with_query({"next": here} if here else {})))

    async def _show(self, page: ConsolePage, request: web.Request, session: ConsoleSession) -> web.Response:
        done = request.query.get("done")
        notice = await self._submissions.result(session, request.path, done) if done else None
        return await self._render(page, self._visit(request, session, {}), session, {"notice": notice})

    async def _act(self, page: ConsolePage, request: web.Request, session: ConsoleSession) -> web.Response:
        form = {"once": secrets.token_hex(8)} | await self._browser.form(request)
        visit = self._visit(request, session, form)
        try:
            session.require_token(form)
            if (action := page.actions.get(form.get("do", ""))) is None:
                raise forged()
            done = await self._submissions.once(session, request.path, form, partial(action, visit))
        except RequestError as error:
            return await self._render(page, visit, session, {"refusal": error})
        return self._browser.send_to(_place_of(request.rel_url.update_query(done=done)))

    async def _render(
        self, page: ConsolePage, visit: Visit, session: ConsoleSession, told: Values
    ) -> web.Response:
        shared: Values = {
            "visit": visit,
            "page": page,
            "sections": [each for each in self._pages if each.title and visit.may(each.needs)],
            "token": session.form_token,
            "once": secrets.token_hex(8),  # tells a form that is filled in again from one that is sent twice
        }
        try:
            async with self._throttle.listing(session.principal.id):
                template, values = page.template, told | await page.load(visit)
            fault = values.get("refusal")
        except RequestError as error:
            template, fault, values = "error", error, {"fault": as_http_error(error)}
        people = await self._identities.among({session.principal.id, *principals_in(values)})
        people |= await self._identities.among(
            {each.owner for each in people.values() if each.personal} - {*people}
        )
        status = as_http_error(fault).status if fault else 200
        response = await self._browser.page(
            template, status, people=people, now=self._clock.moment(), **shared, **values
        )
        response.headers.update(FORM_MAY_LEAVE if page.form_may_leave else {})
        return response

    def _visit(self, request: web.Request, session: ConsoleSession, form: dict[str, str]) -> Visit:
        stated: dict[str, list[str]] = {}
        for name, value in request.query.items():
            if name != "done" and value.strip():
                stated.setdefault(name, []).append(value.strip())
        return Visit(
            self._api, session.principal, request.match_info.get("id"), stated, form, self._clock.now()
        )

    async def _sign_out(self, request: web.Request, session: ConsoleSession) -> web.Response:
        session.require_token(form := await self._browser.form(request))
        await self._sessions.end(session.cookie)
        response = self._browser.send_to(place_in(form.get("next")) or "/sign-in")
        self._browser.set_cookie(response, SESSION_COOKIE, "", 0)
        return response

    async def _export(
        self, page: ConsolePage, request: web.Request, session: ConsoleSession
    ) -> web.StreamResponse:
        visit = self._visit(request, session, {})
        async with self._throttle.listing(session.principal.id):
            return await export(page, request, visit, partial(self._sessions.is_current, session))

    async def _elsewhere(self, request: web.Request) -> web.Response:
        if not request.match_info["rest"]:
            return self._browser.send_to("")
        raise NotFound("There is no such page")


def _same_place(request: web.Request) -> str:
    if "format" in request.match_info:
        return _place_of(request.rel_url.parent.with_query(request.query))
    return _place_of(request.rel_url).removeprefix("/sign-out")


def _place_of(url: URL) -> str:
    return str(url).removeprefix(PATH)


async def _static(request: web.Request) -> web.FileResponse:
    return web.FileResponse(
        _STATIC / request.match_info["name"], headers=HEADERS | {"Cache-Control": "no-cache"}
    )
