"""What a client and a server say they can do, read from either era's shape."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.fields import Fields, fields_of, is_object, opened, raw, read, without
from gateway.protocol.versions import TASKS_EXTENSION, Era

MAX_CAPABILITIES_BYTES = 16 * 1024


class ClientCapabilities(Struct, frozen=True):
    declared: Raw  # as a modern upstream is told them
    # As a legacy upstream is told them: canonical, and without tasks, which legacy servers offer
    # per request. Callers with equal profiles can share an upstream session or a list.
    profile: bytes
    form: bool
    url: bool
    sampling: bool
    sampling_tools: bool
    roots: bool
    tasks: bool

    @property
    def answers_questions(self) -> bool:
        return self.form or self.url or self.sampling or self.roots

    def missing_for(self, method: str, params: Fields) -> dict[str, Any] | None:
        """What the client would have had to declare to be asked this."""
        if method == "elicitation/create":
            if read(params.get("mode"), str) == "url":
                return None if self.url else {"elicitation": {"url": {}}}
            return None if self.form else {"elicitation": {"form": {}} if self.url else {}}
        if method == "sampling/createMessage":
            if "tools" in params:
                return None if self.sampling_tools else {"sampling": {"tools": {}}}
            return None if self.sampling else {"sampling": {}}
        if method == "roots/list":
            return None if self.roots else {"roots": {}}
        return None

    def with_tasks(self) -> "ClientCapabilities":
        declared = opened(self.declared)
        declared["extensions"] = raw({**opened(declared.get("extensions")), TASKS_EXTENSION: {}})
        return msgspec.structs.replace(self, declared=raw(declared), tasks=True)

    def without_tasks(self) -> "ClientCapabilities":
        return client_capabilities(Raw(self.profile), "modern") if self.tasks else self

    def without_roots(self) -> "ClientCapabilities":
        return client_capabilities(raw(without(opened(self.declared), "roots")), "modern")


def client_capabilities(declared: Raw, era: Era) -> ClientCapabilities:
    if len(declared) > MAX_CAPABILITIES_BYTES:
        raise RpcError(INVALID_PARAMS, f"The client's capabilities exceed {MAX_CAPABILITIES_BYTES} bytes")
    return _client_capabilities(bytes(declared), era)


@lru_cache(maxsize=256)
def _client_capabilities(encoded: bytes, era: Era) -> ClientCapabilities:
    declared = read(Raw(encoded), dict[str, Any])
    if declared is None:
        raise RpcError(INVALID_PARAMS, "The client's capabilities must be a JSON object")

    def section(name: str) -> dict[str, Any] | None:
        value = declared.get(name)
        return value if isinstance(value, dict) else None

    elicitation, sampling = section("elicitation"), section("sampling")
    extensions = dict(section("extensions") or {})
    tasks = extensions.pop(TASKS_EXTENSION, None) is not None
    plain = {k: v for k, v in {**declared, "extensions": extensions or None}.items() if v is not None}
    plain.pop("tasks", None)
    profile = msgspec.json.encode(plain, order="sorted")
    return ClientCapabilities(
        declared=Raw(encoded if era == "modern" else profile),
        profile=profile,
        # An elicitation capability that names no mode means forms.
        form=elicitation is not None and ("form" in elicitation or "url" not in elicitation),
        url=elicitation is not None and "url" in elicitation,
        sampling=sampling is not None,
        sampling_tools=sampling is not None and "tools" in sampling,
        roots=section("roots") is not None,
        tasks=tasks and era == "modern",
    )


NO_CAPABILITIES = client_capabilities(Raw(b"{}"), "modern")


class CacheHints(Struct, frozen=True):
    ttl_ms: int | None = None  # None if the server gave none, as legacy ones do not
    private: bool = False

    @classmethod
    def of(cls, result: Fields) -> "CacheHints":
        ttl = read(result.get("ttlMs"), float)
        return cls(
            None if ttl is None else max(int(ttl), 0), read(result.get("cacheScope"), str) == "private"
        )

    @classmethod
    def strictest(cls, hints: Sequence["CacheHints"]) -> "CacheHints":
        ttls = [hint.ttl_ms for hint in hints if hint.ttl_ms is not None]
        return cls(min(ttls, default=None), any(hint.private for hint in hints))

    def as_fields(self) -> Fields:
        return fields_of(ttlMs=self.ttl_ms or 0, cacheScope="private" if self.private else "public")


class Offer(Struct, frozen=True):
    """What a server provides: its answer to `initialize` or `server/discover`."""

    features: frozenset[str] = frozenset()  # tools, prompts, resources, completions, logging
    announces: frozenset[str] = frozenset()  # those of them with `listChanged`
    subscribe: bool = False
    tasks: bool = False
    extensions: Fields = {}  # other than tasks
    experimental: Fields = {}
    instructions: str = ""
    hints: CacheHints = CacheHints()

    @classmethod
    def of(cls, result: Fields, era: Era) -> "Offer":
        declared = {k: opened(v) for k, v in opened(result.get("capabilities")).items() if is_object(v)}
        features = declared.keys() & {"tools", "prompts", "resources", "completions", "logging"}
        extensions = declared.get("extensions", {})
        modern_tasks = extensions.pop(TASKS_EXTENSION, None) is not None
        legacy_tasks = "call" in opened(opened(declared.get("tasks", {}).get("requests")).get("tools"))
        return cls(
            features=frozenset(features),
            announces=frozenset(name for name in features if read(declared[name].get("listChanged"), bool)),
            subscribe=bool(read(declared.get("resources", {}).get("subscribe"), bool)),
            tasks=modern_tasks if era == "modern" else legacy_tasks,
            extensions=_sound(extensions),
            experimental=_sound(declared.get("experimental", {})),
            instructions=read(result.get("instructions"), str) or "",
            hints=CacheHints.of(result),
        )

    def capabilities(self, era: Era) -> dict[str, Any]:
        """The `capabilities` object that tells a client of this era about the offer."""
        declared: dict[str, Any] = {
            name: {"listChanged": True} if name in self.announces else {} for name in sorted(self.features)
        }
        extensions: dict[str, Any] = dict(self.extensions)
        if self.subscribe:
            declared["resources"]["subscribe"] = True
        if self.tasks and era == "modern":
            extensions[TASKS_EXTENSION] = {}
        elif self.tasks:
            declared["tasks"] = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
        if extensions:
            declared["extensions"] = extensions
        if self.experimental:
            declared["experimental"] = self.experimental
        return declared


def _sound(settings: Fields) -> Fields:
    """These are merged with other servers', so one that a client could not decode is left out."""
    return {name: value for name, value in settings.items() if read(value, dict[str, Any]) is not None}
