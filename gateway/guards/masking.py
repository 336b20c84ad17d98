"""Masks what detectors and patterns find in JSON. Only the parts that may hold a find are decoded."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import msgspec
from msgspec import Raw

from gateway.base.detectors.detector import Detector, compile_pattern
from gateway.base.detectors.kinds import DETECTORS, TELLING_NAME, Find, Kind, masked, merged
from gateway.guards.messages import LIST, OBJECT, TEXT, decode_list, decode_object, kind_of
from gateway.protocol.fields import Fields, encode, raw, read
from gateway.protocol.measure import holds_more_than

MASK = "[redacted:{kind}]"
MAX_SECONDS = 60.0
MAX_VALUES = 2_000_000  # of one object or list, with all that is in it
_ZERO = Raw(b"0")
_decode_text = msgspec.json.Decoder(str).decode


class Finder:
    def __init__(self, kinds: Sequence[Kind], patterns: Sequence[str]) -> None:
        self.built_in = [(kind, detector) for kind in dict.fromkeys(kinds) for detector in DETECTORS[kind]]
        self.all = [*self.built_in, *(("patterns", Detector(each, whole=True)) for each in patterns)]
        # An escape can hide a find. The built-in hints allow for all but these two.
        hints = [r"\\" if patterns else r"\\[u/]", *(detector.hint for _, detector in self.built_in)]
        self._searches = [compile_pattern(each).search for each in ("|".join(hints), *patterns)]
        self._is_anchored = any(map(_may_be_anchored, patterns))

    def may_match(self, encoded: Raw | bytes) -> bool:
        return self._is_anchored or any(search(encoded) for search in self._searches)


def _may_be_anchored(pattern: str) -> bool:
    """It may then match a string, and yet not the JSON around that."""
    return any(mark in pattern.replace("[^", "[") for mark in ("^", "$", r"\A", r"\z", r"\B"))


finder_for = lru_cache(maxsize=1024)(Finder)


@lru_cache(maxsize=4096)
def _is_telling(name: str) -> bool:
    return TELLING_NAME.search(name) is not None


class Masker:
    """For one message. Raises ValueError if that is more than it can inspect."""

    def __init__(self, finder: Finder) -> None:
        self.finds: Counter[str] = Counter()
        self.may_change = finder.may_match
        self._finder = finder
        self._deadline = time.monotonic() + MAX_SECONDS

    def rewrite(self, key: str, value: Raw) -> Raw:
        """An object that it opens is written anew, so that nothing stays behind under a repeated key."""
        kind = kind_of(value)
        if kind not in (OBJECT, LIST):
            return self._single(key[-64:], value)
        if not self.may_change(value):
            return value
        self._check_time()
        if len(value) > 2 * MAX_VALUES and holds_more_than(bytes(value), MAX_VALUES):
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")
        if kind == LIST:
            return raw([self.rewrite(key, item) for item in decode_list(value)])
        return raw(self._object(decode_object(value)))

    def _object(self, fields: Fields) -> Fields:
        # Environments and headers are often given as {"name": ..., "value": ...}.
        label = read(fields.get("name") or fields.get("key"), str) if "value" in fields else None
        written: Fields = {}
        for key, value in fields.items():
            name = self._text(key.encode()).decode(errors="replace")
            while name != key and (name in written or name in fields):
                name = f"{name} {len(written) + 1}"
            written[name] = self.rewrite(label if label and key == "value" else key, value)
        return written

    def _single(self, name: str, value: Raw) -> Raw:
        """A number becomes 0, so that it still fits its schema."""
        is_text, is_named = kind_of(value) == TEXT, _is_telling(name)
        if kind_of(value) in b"tfn" or not (is_named or self.may_change(value)):
            return value
        text = _decode_text(value).encode() if is_text else bytes(value)
        changed = self._text(self._within_json(text) if is_text else text)
        if changed == text and is_named:
            changed = self._by_name(name, text)
        if changed == text:
            return value
        return raw(changed.decode(errors="replace")) if is_text else _ZERO

    def _within_json(self, text: bytes) -> bytes:
        """Tools repeat their structured content as text, which has to stay JSON too."""
        document, before = None, self.finds.total()
        if text[:64].lstrip().startswith((b"{", b"[")):
            with suppress(ValueError, RecursionError):
                document = msgspec.json.decode(text, type=Raw)
        changed = encode(self.rewrite("", document)) if document else text
        if self.finds.total() == before:
            return text
        return msgspec.json.format(
            changed, indent=2 if b"\n" in text.strip() else 0 if b'": ' in text else -1
        )

    def _text(self, text: bytes) -> bytes:
        finds = self._finds(text, self._finder.all) if self.may_change(text) else []
        self.finds.update(kind for _, _, kind in finds)
        return masked(text, finds, MASK) if finds else text

    def _by_name(self, name: str, text: bytes) -> bytes:
        """Under "password", a value is found as it would be in a line of text."""
        before = f'"{name}": "'.encode()
        for start, _, kind in self._finds(before + text[:256] + b'"', self._finder.built_in):
            if start == len(before):
                self.finds[kind] += 1
                return MASK.format(kind=kind).encode()
        return text

    def _finds(self, text: bytes, detectors: Sequence[tuple[str, Detector]]) -> list[Find]:
        finds = []
        for kind, detector in detectors:
            for _, found in detector.candidates(text):
                self._check_time()
                if found:
                    finds.append((*found, kind))
        return merged(finds)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise ValueError(f"it takes more than {MAX_SECONDS:g} s")
