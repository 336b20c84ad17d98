"""The resource URIs that a definition or a result names."""

import re
from collections.abc import Callable
from itertools import islice

from msgspec import Raw

from gateway.protocol.fields import encode, read

APP_SCHEME = "ui://"  # of an MCP App's page
MAX_URIS = 256  # in one document

# The value of a key such as "uri", "resourceUri" or "openai/outputTemplate". Starting with a
# literal keeps the search fast over megabytes, and quotes inside text are escaped, so never match.
_URI_VALUE = re.compile(rb'"(?:(?<=[uU]ri")|(?<=outputTemplate"))\s*:\s*("(?:[^"\\]|\\.){1,4096}")')


def uris_in(document: Raw) -> list[str]:
    matches = islice(_URI_VALUE.finditer(memoryview(document)), MAX_URIS)
    return [uri for match in matches if (uri := read(Raw(match[1]), str))]


def with_uris_changed(document: Raw, change: Callable[[str], str]) -> Raw:
    def changed(match: re.Match[bytes]) -> bytes:
        uri = read(Raw(match[1]), str)
        return b'":' + encode(new) if uri and (new := change(uri)) != uri else bytes(match[0])

    return Raw(_URI_VALUE.sub(changed, memoryview(document), MAX_URIS))
