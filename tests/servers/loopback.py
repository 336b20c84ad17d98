from aiohttp.test_utils import TestServer

from tests.support.ports import free_port


async def outside_pytest(app, port, **options):
    """In place of the fixture `aiohttp_server`."""
    await (server := TestServer(app, port=port)).start_server(**options)
    return server


class LoopbackServer:
    """A server in the test's own process. It keeps its port when a test stops it and starts it again.

    `aiohttp_server` is pytest-aiohttp's fixture, which also stops it after the test.
    """

    def __init__(self, aiohttp_server):
        self.port, self._aiohttp_server = free_port(), aiohttp_server

    def application(self):
        raise NotImplementedError

    async def start(self, ssl_context=None):
        self._server = await self._aiohttp_server(
            self.application(), port=self.port, ssl=ssl_context, shutdown_timeout=0.01, access_log=None
        )
        return self

    async def stop(self):
        await self._server.close()
