"""An upstream's `tools`, and one entry of the `toolsets` section."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from gateway.base.globs import literal_start
from gateway.settings.document import Invalid
from gateway.settings.section import Section, about

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolOverride(Section, frozen=True, kw_only=True):
    SENTENCE: ClassVar[str] = "description"

    hide: Annotated[bool | None, about("Neither list it nor let it be called.")] = None
    name: Annotated[str | None, about("What clients call it, after the prefix. Rules keep the original.")] = (
        None
    )
    title: Annotated[str | None, about("In place of its own.")] = None
    description: Annotated[str | None, about("In place of its own.")] = None
    read_only: Annotated[bool | None, about("Its `readOnlyHint`, for clients and rules.")] = None
    destructive: Annotated[
        bool | None, about("Its `destructiveHint`. `true` also ends its being read-only.")
    ] = None
    idempotent: Annotated[
        bool | None, about("Its `idempotentHint`. `false` also ends its being read-only.")
    ] = None
    open_world: Annotated[bool | None, about("Its `openWorldHint`.")] = None
    arguments: Annotated[
        dict[str, Any], about("Set by the gateway on each call, and refused from callers.")
    ] = {}

    def __post_init__(self) -> None:
        if self.name is not None and not _TOOL_NAME.fullmatch(self.name):
            raise Invalid("name", because="use up to 64 letters, digits, - and _")
        if self.read_only and self.is_writing:
            raise Invalid(
                "read_only", because="a read-only tool is idempotent and not destructive; remove one of them"
            )
        try:
            json.dumps(self.arguments, allow_nan=False)
        except ValueError:
            raise Invalid("arguments", because="JSON has no infinity or NaN; write a number") from None

    @property
    def is_writing(self) -> bool:
        return self.destructive is True or self.idempotent is False


def check_overrides(overrides: Mapping[str, ToolOverride]) -> None:
    renamed: dict[str, str] = {}
    for glob, override in overrides.items():
        if override.name is None:
            continue
        if literal_start(glob) != glob:
            raise Invalid("tools", glob, "name", because="a glob may match several tools; name one of them")
        if (first := renamed.setdefault(override.name, glob)) != glob:
            raise Invalid("tools", glob, "name", because=f"'{first}' is given that name too; pick another")


class ToolsetSettings(Section, frozen=True, kw_only=True):
    SENTENCE: ClassVar[str] = "instructions"
    NEVER_EMPTY: ClassVar[tuple[str, ...]] = ("tools",)  # commenting out the last must not give every tool

    tools: Annotated[tuple[str, ...], about("Globs over `<upstream>__<tool>`, built-in tools included.")] = (
        "*",
    )
    instructions: Annotated[str, about("Guidance for models, given after the top-level one.")] = ""
    discovery: Annotated[
        Literal["list", "search"],
        about("`search` lists `tools__search` and `tools__call` in place of the tools."),
    ] = "list"
    always: Annotated[
        tuple[str, ...], about("Globs over those of its tools that `search` lists anyway.")
    ] = ()
