"""What `<prefix>__connect` answers once its caller has a connection. Until then it is refused."""

from functools import lru_cache

from msgspec import Struct

from gateway.activity.recorder import CallRecord
from gateway.catalog.builtin import READS, BuiltinTool
from gateway.protocol.call import Call, Result
from gateway.protocol.fields import fields_of
from gateway.upstream.lists.naming import SEPARATOR
from gateway.upstream.lists.unconnected import CONNECT


class _Anything(Struct):
    pass


@lru_cache(maxsize=1024)
def connect_tool(upstream: str) -> BuiltinTool:
    async def connected(call: Call, arguments: _Anything, record: CallRecord) -> Result:
        text = f"'{upstream}' is connected, and its tools are now listed."
        return Result(fields_of(content=[{"type": "text", "text": text}]))

    return BuiltinTool(upstream + SEPARATOR + CONNECT, connected, READS, governed=False)
