"""The format of a policy file's `guards`."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from gateway.base.detectors.detector import compile_pattern
from gateway.base.detectors.kinds import DetectorKind
from gateway.policy.entries import check_globs, check_name
from gateway.settings.document import Duration, Invalid
from gateway.settings.section import Section, about, check_headers, url_secrets, web_url

Check = Literal["arguments", "results"]
_TIMEOUT = Duration(2)
MIN_BYTES = 256  # room for the note that says what was cut


class Guard(Section, frozen=True, kw_only=True):
    name: str = ""  # the loader names one that has none after its place
    tools: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    check: tuple[Check, ...] = ("results",)
    action: Literal["mask", "block", "flag"] = "mask"
    find: tuple[DetectorKind, ...] = ()
    patterns: tuple[str, ...] = ()
    max_bytes: Annotated[int | None, about("Of the content's JSON.", ge=MIN_BYTES)] = None
    url: str | None = None
    headers: dict[str, str] = {}
    timeout: Duration = _TIMEOUT
    on_error: Literal["block", "allow"] = "block"

    def __post_init__(self) -> None:
        check_globs(self.tools, self.resources, self.prompts)
        check_name(self.name)
        if not self.check:
            raise Invalid("check", because="is empty; write [arguments], [results] or both")
        if sum(map(bool, (self.find or self.patterns, self.max_bytes, self.url))) != 1:
            raise Invalid(
                because="needs one of: find or patterns; max_bytes; url. For more, write more guards"
            )
        for index, pattern in enumerate(self.patterns):
            try:
                if compile_pattern(pattern).search(b""):
                    raise ValueError("it matches where there is no text")
            except ValueError as error:
                raise Invalid("patterns", index, because=f"is not a usable RE2 pattern: {error}") from None
        if self.url is not None:
            check_headers(self.headers, web_url(self.url, "url"), ("content-type", "content-length"))
        elif self.headers or self.on_error != "block" or self.timeout != _TIMEOUT:
            raise Invalid(because="headers, timeout and on_error apply only with url; remove them")

    @property
    def fingerprint(self) -> str:
        """Tells whether stored content has passed this guard."""
        essentials = replace(self, tools=("*",), resources=(), prompts=(), headers={})
        return hashlib.sha256(msgspec.json.encode(essentials, enc_hook=float)).hexdigest()[:16]

    def secrets(self) -> Iterator[str]:
        yield from url_secrets(self.url)
        for value in self.headers.values():
            yield from (value, value.rpartition(" ")[2])


def fingerprints_of(guards: Iterable[Guard]) -> tuple[str, ...]:
    return tuple(guard.fingerprint for guard in guards)
