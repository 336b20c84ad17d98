"""One address in front of several servers, as a managed Redis has."""

import asyncio
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace


@asynccontextmanager
async def forwarding(port):
    """Set `target` to send new connections elsewhere. Those that are open stay where they are."""

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        tasks.append(asyncio.current_task())
        with suppress(asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", address.target)
            try:
                await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
            finally:
                writer.close()
                far_writer.close()

    tasks, server = [], await asyncio.start_server(forward, "127.0.0.1", 0)
    address = SimpleNamespace(port=server.sockets[0].getsockname()[1], target=port)
    try:
        yield address
    finally:
        server.close()
        for task in tasks:
            task.cancel()
