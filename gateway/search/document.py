"""What is indexed."""

from msgspec import Struct


class Document(Struct, frozen=True):
    id: str  # unique across the spaces that are searched together
    text: str
    payload: Struct  # what a hit gives back, as JSON
    vector: bytes = b""  # from `SearchIndex.embed`
