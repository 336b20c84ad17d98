"""Matches a rule's globs against names and URIs, however a server might read those."""

import posixpath
import re
from collections.abc import Collection
from urllib.parse import unquote

from gateway.base.globs import literal_start, matcher
from gateway.policy.model import Effect
from gateway.policy.plan import Subject


def matches_any(glob: str, names: Collection[str]) -> bool:
    return any(map(matcher((glob,)), names))


def covers(globs: tuple[str, ...], subject: Subject, effect: Effect) -> bool:
    """To allow, a rule must match however the name is read. To restrict, one reading is enough."""
    if subject.listed or not globs:
        return bool(matcher(globs)(subject.name))
    reread = _resolved if subject.category == "resources" else _stripped
    strict = effect == "allow"
    as_sent = matcher(globs, not strict)(subject.name)
    # A glob is reread too, so that its own escapes are resolved alike. Where that cuts it short at a
    # "?", it would restrict more than it says, so it then counts only as written.
    loose = tuple(reread(glob) if strict or "?" not in glob else glob for glob in globs)
    as_read = matcher(loose + globs, not strict)(reread(subject.name))
    return bool(as_sent and as_read if strict else as_sent or as_read)


def may_reach(glob: str, upstream: str | None) -> bool:
    literal = literal_start(glob)
    return upstream is None or literal.startswith(f"{upstream}__") or f"{upstream}__".startswith(literal)


def takes_all(glob: str, upstream: str | None) -> bool:
    """Whether it matches every name of an upstream's, or with None every name."""
    return glob.endswith("*") and bool(matcher((glob,))(f"{upstream}__" if upstream else ""))


def includes(wider: str, glob: str) -> bool:
    """Whether `wider` plainly matches every name that `glob` does."""
    start = literal_start(wider)
    return wider == glob or (wider == f"{start}*" and literal_start(glob).startswith(start))


def _stripped(name: str) -> str:
    return "__".join(part.strip() for part in name.split("__", 1))


def _resolved(uri: str) -> str:
    """What a server might take it for. URL parsers drop tabs and line breaks, and several read a
    backslash as a slash."""
    loose = re.sub(r"(?s)[?#\0].*", "", re.sub(r"[\t\r\n]", "", uri).strip())
    loose = re.sub(r"(?i)^file:(//localhost(?=/)|(?=/[^/]))", "file://", unquote(loose).replace("\\", "/"))
    root, path = re.findall(r"(?s)^([^/]*(?://[^/]*)?)(.*)", loose)[0]
    resolved = posixpath.normpath("/" + path.lstrip("/")) if path else ""
    return str(root) + resolved + ("/" if path.endswith("/") and resolved != "/" else "")
