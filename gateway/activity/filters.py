"""What events can be filtered on. There is no I/O here."""

import fnmatch
import math
import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.activity.events import Finding, Outcome, Shadow
from gateway.store.contract import LogEntry

EVERYONE = ""  # the scope that has every event
ANY = "*"
MAX_GLOB_LENGTH, MAX_WILDCARDS = 256, 16  # beyond which a tool's name is taken as it is


class Series(Struct, frozen=True, array_like=True, gc=False):
    """What like events have in common."""

    tool: str | None
    upstream: str | None
    outcome: Outcome
    rule: str | None
    owner: str | None
    # A held call's time is a person's, and a refused one's says nothing about its tool.
    timed: bool
    any_tool: bool = False  # it stands for several tools, whose names it does not have
    # What each of its samples adds to the number of calls. A held call has several events, and counts once.
    calls: int = 1
    is_event: bool = True  # if not, it is there only for that count
    shadow: tuple[str, ...] = ()  # the names of the shadow rules that matched
    guards: tuple[str, ...] = ()  # and of the guards that fired


class _Facts(Struct, gc=False):
    owner: str | None = None


class Indexed(Struct, gc=False):
    """The part of an event that is indexed."""

    principal: str
    upstream: str | None
    tool: str | None
    outcome: Outcome
    duration_ms: float = 0
    rule: str | None = None
    decision_id: str | None = None
    owner: str | None = None
    facts: _Facts | None = None  # store format 1 has the owner only here
    type: str = "call"
    held_at: datetime | None = None
    follow_up: bool = False
    shadow: tuple[Shadow, ...] = ()
    guards: tuple[Finding, ...] = ()

    @property
    def series(self) -> Series:
        timed = self.decision_id is None and self.outcome in ("ok", "tool_error")
        owner = self.owner or (self.facts.owner if self.facts else None)
        calls, is_event = int(self.ends_a_call), self.type != "settlement"
        series = Series(
            self.tool, self.upstream, self.outcome, self.rule, owner, timed, False, calls, is_event
        )
        if not (self.shadow or self.guards):
            return series
        guards = tuple(sorted({each.guard for each in self.guards}))
        return replace(series, shadow=tuple(each.rule for each in self.shadow), guards=guards)

    @property
    def ends_a_call(self) -> bool:
        if self.type != "call" or self.decision_id is None:
            return True
        is_follow_up = self.follow_up or self.tool == "action__wait"  # store format 1 has only the name
        return not (is_follow_up or self.held_at or self.outcome == "pending_approval")

    def samples(self, time: float) -> list[tuple[Series, float]]:
        """Each with its time. A call counts as held until its execution or settlement takes that back."""
        series = self.series
        if self.held_at is None:
            return [(series, time)]
        calls = 1 if self.type == "call" else -1
        held = replace(series, outcome="pending_approval", calls=calls, is_event=False, guards=())
        return [(series, time), (held, self.held_at.timestamp())]


decode_indexed = msgspec.json.Decoder(Indexed).decode


def principal_scope(principal: str) -> str:
    return f"principal {principal}"


def agents_scope(owner: str) -> str:
    return f"agents of {owner}"


@lru_cache(maxsize=64)
def _matcher(glob: str) -> Callable[[str], object]:
    """Not by `fnmatchcase`, which would keep thousands of callers' patterns."""
    is_glob = len(glob) <= MAX_GLOB_LENGTH and 0 < sum(map(glob.count, "*?[")) <= MAX_WILDCARDS
    return re.compile(fnmatch.translate(glob) if is_glob else "(?!)").match


def _has(names: tuple[str, ...], wanted: str) -> bool:
    return bool(names) if wanted == ANY else wanted in names


class Filter(Struct, frozen=True, kw_only=True):
    outcomes: frozenset[Outcome]
    principal: str | None = None
    owner: str | None = None  # a user, together with their agents
    tool: str | None = None  # a name or a glob
    upstream: str | None = None
    rule: str | None = None
    shadow: str | None = None  # a name, or ANY
    guard: str | None = None  # likewise
    since: float = 0
    until: float = math.inf

    @property
    def scopes(self) -> list[str]:
        """No event is in two of them."""
        if self.principal is not None:
            return [principal_scope(self.principal)]
        return [principal_scope(self.owner), agents_scope(self.owner)] if self.owner else [EVERYONE]

    def admits(self, series: Series) -> bool:
        """For a series of one of its scopes."""
        return (
            series.outcome in self.outcomes
            and self.upstream in (None, series.upstream)
            and self.rule in (None, series.rule)
            and (self.shadow is None or _has(series.shadow, self.shadow))
            and (self.guard is None or _has(series.guards, self.guard))
            and (self.principal is None or self.owner in (None, self.principal, series.owner))
            and (
                self.tool in (None, series.tool)
                or series.any_tool
                or (series.tool is not None and _matcher(self.tool or "")(series.tool) is not None)
            )
        )

    def admits_entry(self, entry: LogEntry) -> bool:
        event = decode_indexed(entry.value)
        series = event.series
        return (
            series.is_event
            and self.since <= entry.time < self.until
            and self.principal in (None, event.principal)
            and self.owner in (None, event.principal, series.owner)
            and self.admits(series)
        )
