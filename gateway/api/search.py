"""The `q` of a list: words that an item must all have."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

Words = Annotated[
    str,
    Meta(max_length=200, description="Words, or parts of words, that must all occur. Case does not matter."),
]


def has_words(words: str, texts: Iterable[str | None]) -> bool:
    if not words:
        return True
    text = "\n".join(filter(None, texts)).casefold()
    return all(word in text for word in words.casefold().split())
