"""What the console asks of a browser: its headers, its cookies, and forms that come from its own pages."""

import asyncio
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import web
from yarl import URL

from gateway.base.errors import Forbidden
from gateway.http.bodies import read_body

PATH = "/console"
SESSION_COOKIE = "mcp_gateway_console"
MAX_FORM_BYTES = 64 << 10
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; frame-ancestors 'none'"
)
# Browsers hold every redirect after a form to `form-action`, and a client may send its own.
FORM_MAY_LEAVE = {"Content-Security-Policy": _POLICY}
HEADERS = {
    "Content-Security-Policy": f"{_POLICY}; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def forged() -> Forbidden:
    return Forbidden("This form is out of date, or came from another site. Try again")


class Browser:
    def __init__(self, base_url: str) -> None:
        self.url = base_url + PATH
        self.root = URL(self.url).raw_path  # as the browser sees it, which a proxy may have prefixed
        self._origin = str(URL(base_url).origin())

    async def page(self, template: str, status: int = 200, /, **values: Any) -> web.Response:
        def render() -> str:
            from gateway.console.markup import templates  # Jinja takes a while to import

            return templates.get_template(f"{template}.html").render(root=self.root, **values)

        text = await asyncio.to_thread(render)
        return web.Response(text=text, status=status, content_type="text/html", headers=HEADERS)

    def send_to(self, place: str) -> web.Response:
        """`place` is a path within the console, or any URL that the gateway chose."""
        location = self.root + place if place[:1] in ("", "/", "?") else place
        return web.Response(status=303, headers={**HEADERS, "Location": location})

    def set_cookie(self, response: web.Response, name: str, value: str, life: int | None = None) -> None:
        # Lax, because a review link is opened from a chat message, and a provider sends people back here.
        secure = self._origin.startswith("https:")
        response.set_cookie(
            name, value, max_age=life, path=self.root, httponly=True, secure=secure, samesite="Lax"
        )

    def is_elsewhere(self, request: web.Request) -> bool:
        """Whether a form was opened under another name for the gateway, such as 127.0.0.1 for localhost."""
        return request.headers.get("Origin", self._origin) != self._origin

    async def form(self, request: web.Request) -> dict[str, str]:
        """SameSite is not enough, since it counts another port or subdomain as the same site."""
        site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
        own = (None, self._origin, f"{request.scheme}://{request.host}")
        if not (site in ("same-origin", "none") if site else origin in own):
            raise forged()
        body = await read_body(request.clone(client_max_size=MAX_FORM_BYTES))
        return dict(parse_qsl(body.decode(errors="replace").replace("%0D%0A", "%0A")))
