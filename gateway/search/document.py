"""What is indexed."""

from collections.abc import Mapping

from msgspec import Struct

Terms = Mapping[str, float]  # each with its weight


class Document(Struct, frozen=True):
    id: str  # unique across the spaces that are searched together
    text: str
    payload: Struct  # what a hit gives back, as JSON
    vector: bytes = b""  # from `SearchIndex.embed`
    terms: Terms | None = None  # in place of those of its text
