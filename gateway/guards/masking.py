"""Masks what detectors and patterns find in JSON. Only the parts that may hold a find are decoded."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import msgspec
from msgspec import Raw

from gateway.base.detectors.detector import Detector, Prefilter, compile_pattern
from gateway.base.detectors.kinds import DETECTORS, TELLING_NAME, DetectorKind, Find, masked, merged
from gateway.guards.messages import LIST, OBJECT, TEXT, decode_list, decode_object, kind_of
from gateway.protocol.fields import Fields, encode, raw, read
from gateway.protocol.measure import holds_more_than

MASK = "[redacted:{kind}]"
MAX_VALUES = 2_000_000  # of one object or list, with all that is in it
_PLURAL = re.compile(r"(?i)(?<!s)(?<!secret)s$")  # "secrets" is as often a list of their names
_ZERO = Raw(b"0")
_decode_text = msgspec.json.Decoder(str).decode


Named = tuple[str, Detector]


class Finder:
    def __init__(self, kinds: Sequence[DetectorKind], patterns: Sequence[str]) -> None:
        self._built_in: list[Named] = [
            (kind, each) for kind in dict.fromkeys(kinds) for each in DETECTORS[kind]
        ]
        self.patterns: list[Named] = [("patterns", Detector(each, whole=True)) for each in patterns]
        # An escape can hide a find. The built-in hints allow for all but these two.
        self._hints = Prefilter(
            [*(each.hint for _, each in self._built_in), r"\\" if patterns else r"\\[u/]"]
        )
        self._searches = [compile_pattern(each).search for each in patterns]
        self._is_anchored = any(map(_may_be_anchored, patterns))

    def may_match(self, encoded: Raw | bytes) -> bool:
        if self._is_anchored or self._hints.matching(encoded):
            return True
        return bool(self._searches) and any(search(encoded) for search in self._searches)

    def built_in_for(self, text: bytes) -> list[Named]:
        return [self._built_in[place] for place in self._hints.matching(text) if place < len(self._built_in)]


def _may_be_anchored(pattern: str) -> bool:
    """It may then match a string, and yet not the JSON around that."""
    return any(mark in pattern.replace("[^", "[") for mark in ("^", "$", r"\A", r"\z", r"\B"))


finder_for = lru_cache(maxsize=1024)(Finder)


@lru_cache(maxsize=4096)
def _is_telling(name: str) -> bool:
    return TELLING_NAME.search(name) is not None


def _is_json(text: bytes) -> bool:
    """Only an object or a list counts."""
    if text[:64].lstrip().startswith((b"{", b"[")):
        with suppress(ValueError, RecursionError):
            return bool(msgspec.json.decode(text, type=Raw))
    return False


def _formatted_like(original: bytes, document: bytes) -> bytes:
    if b"\n" in original.strip():
        return msgspec.json.format(document, indent=2)
    return msgspec.json.format(document, indent=0 if b'": ' in original else -1)


class Masker:
    """For one message. Raises ValueError if that is more than it can inspect."""

    def __init__(self, finder: Finder) -> None:
        self.finds: Counter[str] = Counter()
        self.may_change = finder.may_match
        self._finder = finder
        self._plain_keys: set[str] = set()

    def rewrite(self, key: str, value: Raw) -> Raw:
        """An object that it opens is written anew, so that nothing stays behind under a repeated key."""
        kind = kind_of(value)
        if kind not in (OBJECT, LIST):
            return self._single(key[-64:], value)
        if not ((kind == LIST and _is_telling(key[-64:])) or self.may_change(value)):
            return value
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
            name = key if key in self._plain_keys else self._key(key)
            while name != key and (name in written or name in fields):
                name = f"{name} {len(written) + 1}"
            written[name] = self.rewrite(label if label and key == "value" else key, value)
        return written

    def _key(self, key: str) -> str:
        """Rows repeat their keys, so those that hold nothing are remembered."""
        name = self._text(key.encode()).decode(errors="replace")
        if name == key and len(key) <= 64 and len(self._plain_keys) < 1024:
            self._plain_keys.add(key)
        return name

    def _single(self, name: str, value: Raw) -> Raw:
        """A number becomes 0, so that it still fits its schema."""
        if (kind := kind_of(value)) in b"tfn":
            return value
        text = _decode_text(value).encode() if kind == TEXT else bytes(value)
        changed = self._by_name(name, text) or (self._as_json(text) if _is_json(text) else self._text(text))
        if changed == text:
            return value
        return raw(changed.decode(errors="replace")) if kind == TEXT else _ZERO

    def _as_json(self, text: bytes) -> bytes:
        """Tools repeat their structured content as text, which has to stay JSON too."""
        before = self.finds.total()
        changed = encode(self.rewrite("", Raw(text.strip())))
        # The text as a whole can still show a pattern that spans a key and its value, or a repeated key.
        detectors = self._finder.patterns
        if self.finds.total() > before:
            text = _formatted_like(text, changed)
        else:
            detectors = detectors + self._finder.built_in_for(text)
        if not (finds := self._counted(text, detectors)):
            return text
        with_masks, with_zeros = masked(text, finds, MASK), masked(text, finds, "0")
        return with_zeros if _is_json(with_zeros) and not _is_json(with_masks) else with_masks

    def _text(self, text: bytes) -> bytes:
        detectors = self._finder.built_in_for(text) + self._finder.patterns
        return masked(text, finds, MASK) if detectors and (finds := self._counted(text, detectors)) else text

    def _counted(self, text: bytes, detectors: Sequence[Named]) -> list[Find]:
        finds = merged(_finds(text, detectors))
        for _, _, kind in finds:
            self.finds[kind] += 1
        return finds

    def _by_name(self, name: str, text: bytes) -> bytes | None:
        """Under "password", a value is found as it would be in a line of text."""
        if not _is_telling(name):
            return None
        before = b'"%b": "' % _PLURAL.sub("", name).encode()
        line = before + text[:256] + b'"'
        for start, end, kind in _finds(line, self._finder.built_in_for(line)):
            if start == len(before) and (end == len(line) - 1 or kind == "secrets"):
                self.finds[kind] += 1
                return MASK.format(kind=kind).encode()
        return None


def _finds(text: bytes, detectors: Sequence[Named]) -> list[Find]:
    return [(*found, kind) for kind, each in detectors for _, found in each.candidates(text) if found]
