"""Masks secrets and cuts values down to size, for logs and activity events."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec

from gateway.base.detectors.detector import Prefilter
from gateway.base.detectors.kinds import DETECTORS, masked, merged
from gateway.base.detectors.secrets import SECRET_WORDS, SECRETS, SPOKEN_SECRETS

MASK = "[redacted]"
MAX_TEXT = 1024
MAX_VALUES = 256
MAX_DEPTH = 12
MAX_DOCUMENT_BYTES = 1 << 20
# Masking a configured value shorter than this would mangle ordinary words.
MIN_KNOWN_SECRET = 8
# Text is masked before it is cut, and this much further, so that a cut never leaves half a secret.
OVERSCAN = 512
_CHARACTERS_PER_VALUE = 64  # long text counts as several values

_SECRET_KEY = re.compile(
    rf"(?:{SECRET_WORDS}|authorization|cookie|credential|signature|card[_-]?number)(?!iz)"
    r"|(?:^|[_-])(?:auth|pwd|pass|pin|otp|cvv|cvc|ssn|jwt|bearer)$",
    re.IGNORECASE,
)
# Not email addresses, which are how people are known.
_CHECKED = (*SPOKEN_SECRETS, *DETECTORS["card"], *DETECTORS["iban"], *DETECTORS["us_ssn"])
_DETECTORS = (*SECRETS, *_CHECKED)
_HINTS = Prefilter(detector.hint for detector in _DETECTORS)
_ALTERED = re.compile(r"\[(redacted|\d+ (more|bytes|characters))\]")


@lru_cache(maxsize=4096)
def is_secret_key(key: str) -> bool:
    return _SECRET_KEY.search(key) is not None


def is_secret_field(fields: dict[str, Any], key: str) -> bool:
    # Environments and headers are often given as {"name": ..., "value": ...}.
    label = (str(fields.get("name") or fields.get("key")) if key == "value" else key)[:200]
    # A number of tokens is no secret.
    return is_secret_key(label) and not (isinstance(fields[key], int) and "token" in label.lower())


def is_altered(value: Any) -> bool:
    """Whether a value that a Redactor has given shows signs of masking or cutting."""
    return _ALTERED.search(msgspec.json.encode(value).decode()) is not None


class Redactor:
    """Knows what secrets look like, and the ones in the configuration by heart."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._known: list[str] = []
        self.learn(known)

    def learn(self, secrets: Iterable[str]) -> None:
        new = {secret for secret in secrets if len(secret) >= MIN_KNOWN_SECRET}
        self._known = sorted(new.union(self._known), key=len, reverse=True)

    def text(self, text: str, limit: int = MAX_TEXT) -> str:
        kept = text[: limit + OVERSCAN]
        if len(kept) >= MIN_KNOWN_SECRET:
            for secret in self._known:
                kept = kept.replace(secret, MASK)
            kept = _without_finds(kept)
        if len(text) > limit + OVERSCAN:  # masks may have drawn the end of what was scanned into view
            unmasked_end = len(kept.rpartition(MASK)[2])
            return f"{kept[: min(limit, len(kept) - min(unmasked_end, OVERSCAN))]}… [{len(text)} characters]"
        return f"{kept[:limit]}… [{len(text)} characters]" if len(kept) > limit else kept

    def value(self, value: Any) -> Any:
        """A copy of a JSON-like value that is safe to keep, of at most MAX_VALUES values."""
        return self._copy(value, MAX_DEPTH, [MAX_VALUES])

    def document(self, document: bytes | msgspec.Raw) -> Any:
        """The same for encoded JSON. What is too large to decode promptly is only measured."""
        if len(document) <= MAX_DOCUMENT_BYTES:
            try:
                return self.value(msgspec.json.decode(document))
            except (ValueError, RecursionError):
                pass
        return f"[{len(document)} bytes]"

    def _copy(self, value: Any, depth: int, budget: list[int]) -> Any:
        budget[0] -= 1
        if isinstance(value, str):
            budget[0] -= min(len(value), MAX_TEXT + OVERSCAN) // _CHARACTERS_PER_VALUE
            return self.text(value)
        if isinstance(value, (list, tuple)):
            items: list[Any] = []
            for item in value:
                if budget[0] <= 0 or not depth:
                    return [*items, f"[{len(value) - len(items)} more]"]
                items.append(self._copy(item, depth - 1, budget))
            return items
        if not isinstance(value, dict):
            is_card = type(value) is int and 10**13 <= value < 10**16 and self.text(str(value)) == MASK
            return MASK if is_card else value
        fields: dict[str, Any] = {}
        for key, item in value.items():
            if budget[0] <= 0 or not depth:
                return {**fields, "…": f"[{len(value) - len(fields)} more]"}
            kept = MASK if is_secret_field(value, key) else item
            name = key if len(key) < MIN_KNOWN_SECRET else self.text(key, 200)
            fields[name] = self._copy(kept, depth - 1, budget)
        return fields


def _without_finds(text: str) -> str:
    """A false alarm costs little here, so whatever stands where a secret would is masked unchecked."""
    if not (hinted := _HINTS.matching(encoded := text.encode(errors="surrogatepass"))):
        return text
    finds = []
    for detector in map(_DETECTORS.__getitem__, hinted):
        for candidate, found in detector.candidates(encoded):
            finds += [(*span, "") for span in (found, detector in SECRETS and candidate) if span]
    return masked(encoded, merged(finds), MASK).decode(errors="surrogatepass")
