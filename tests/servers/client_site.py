"""The web site of a client, where its metadata document is."""

from aiohttp import web

from tests.servers.loopback import LoopbackServer
from tests.support.oauth import CALLBACK


class ClientSite(LoopbackServer):
    def __init__(self, aiohttp_server, origin="http://127.0.0.1"):
        super().__init__(aiohttp_server)
        self.url = f"{origin}:{self.port}/client.json"
        self.document = {
            "client_id": self.url,
            "client_name": "Published Client",
            "redirect_uris": [CALLBACK],
        }
        self.hits, self.headers, self.answer = 0, {}, None

    def application(self):
        async def handle(request):
            self.hits += 1
            return (
                await self.answer() if self.answer else web.json_response(self.document, headers=self.headers)
            )

        app = web.Application()
        app.router.add_get("/{path:.*}", handle)
        return app
