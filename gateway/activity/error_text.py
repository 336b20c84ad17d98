"""Masks a call's secrets in its error, which may repeat them without their names."""

import json
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any
from urllib.parse import quote

import msgspec

from gateway.base.redaction import MASK, MAX_DOCUMENT_BYTES, OVERSCAN, Redactor, is_secret_field

MAX_ERROR = 500  # characters
MAX_VALUES, MAX_SECRETS = 5000, 50  # of the arguments
MIN_SECRET = 4
RECOGNIZED_BY = 12  # characters at its start, since an error may have only the start of a long one
_WINDOW = MAX_ERROR + OVERSCAN


def secrets_in(arguments: msgspec.Raw) -> set[str] | None:
    """Every value under a secret's name. None if the arguments are too large to tell."""
    if len(arguments) > MAX_DOCUMENT_BYTES:
        return None
    try:
        waiting: list[tuple[Any, bool]] = [(msgspec.json.decode(arguments), False)]
    except (ValueError, RecursionError):
        return None
    found: set[str] = set()
    for value, is_secret in waiting:  # which grows meanwhile
        if isinstance(value, dict | list) and len(waiting) + len(value) > MAX_VALUES:
            return None
        if isinstance(value, dict):
            waiting += [(item, is_secret or is_secret_field(value, key)) for key, item in value.items()]
        elif isinstance(value, list):
            waiting += [(item, is_secret) for item in value]
        elif is_secret and type(value) in (str, int) and len(str(value)) >= MIN_SECRET:
            found.add(str(value)[:_WINDOW])
    return found if len(found) <= MAX_SECRETS else None


def masked_error(text: str, secrets: set[str], redactor: Redactor) -> str:
    window = text[: _WINDOW + RECOGNIZED_BY]
    spans = sorted(span for secret in secrets for form in _forms(secret) for span in _spans(window, form))
    parts, done = [], 0
    for start, end in spans:
        if start >= done:
            parts += [window[done:start], MASK]
        done = max(done, end)
    masked = redactor.text("".join([*parts, window[done:_WINDOW]]), _WINDOW)
    is_whole = len(text) <= _WINDOW and len(masked) <= MAX_ERROR
    return masked if is_whole else f"{masked[:MAX_ERROR]}… [{len(text)} characters]"


def _forms(secret: str) -> set[str]:
    """As it is, and as it reads in JSON, in a Python string and in a URL."""
    in_json = (json.dumps(secret, ensure_ascii=escaped)[1:-1] for escaped in (True, False))
    return {secret, *in_json, repr(secret)[1:-1], quote(secret, safe="")}


def _spans(text: str, secret: str) -> Iterator[tuple[int, int]]:
    end = 0
    while (start := text.find(secret[:RECOGNIZED_BY], end)) >= 0:
        end = start + len(commonprefix([text[start:], secret]))  # noqa: RUF071  these are no paths
        yield start, end
