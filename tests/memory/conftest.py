import pytest

from tests.support.wire import text_of


class MemoryClient:
    """One client's memory tools. Each gives its structured result, or the text of its error."""

    def __init__(self, client):
        self.client = client

    def __getattr__(self, name):
        async def call(**arguments):
            result = await self.client.call(f"memory__{name}", **arguments)
            return text_of(result) if result.get("isError") else result["structuredContent"]

        return call

    async def recall(self, query, **more):
        return [item["memory"] for item in (await self.search(query=query, **more))["items"]]


@pytest.fixture
def serve_with_memory(serve):
    async def start(memory=None, **config):
        gateway = await serve(memory=memory or {}, **config)
        gateway.memory_client = lambda token, era="modern": MemoryClient(gateway.wire(era, token))
        return gateway

    return start
