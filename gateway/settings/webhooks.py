"""The `webhooks` section."""

import base64
import hashlib
import re
from collections.abc import Iterator
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Annotated, Literal

from yarl import URL

from gateway.settings.document import Duration, Invalid
from gateway.settings.section import Section, about, networks_in, url_secrets, web_url

EventName = Literal[
    "decision.created", "decision.resolved", "tool.changed", "tool_call.completed", "trigger.dead"
]
ACTION_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.:/-]{0,99}$(?!\n)"
MIN_SECRET_BYTES = 16


class DeclaredHandler(Section, frozen=True, kw_only=True):
    name: Annotated[str | None, about("Its id is `hdl_<name>`; made from `url` if unset.")] = None
    url: Annotated[str, about("Where deliveries go.")]
    secret: Annotated[str | None, about("`whsec_` and base64. Only `format: slack` can do without.")] = None
    actions: Annotated[tuple[str, ...], about("The actions that it carries out, for every caller.")] = ()
    events: Annotated[tuple[EventName, ...], about("The events that it gets.")] = ()
    format: Annotated[Literal["envelope", "slack"], about("The form of the body.")] = "envelope"
    owner: Annotated[str | None, about("The principal that sends its callbacks; any admin if unset.")] = None

    def __post_init__(self) -> None:
        if web_url(self.url, "url").user is not None:
            raise Invalid("url", because="must have no user name or password")
        if self.name is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,60}", self.name):
            raise Invalid("name", because="use up to 60 letters, digits, - and _")
        if not self.actions and not self.events:
            raise Invalid(because="needs actions or events")
        for index, action in enumerate(self.actions):
            if not re.fullmatch(ACTION_PATTERN, action):
                raise Invalid("actions", index, because="use up to 100 letters, digits and _.:/-")
        if self.format == "slack" and self.actions:
            raise Invalid("actions", because="Slack cannot carry out an action; give it only events")
        if (self.secret is not None or self.format != "slack") and not _is_secret(self.secret or ""):
            raise Invalid(
                "secret", because='needs a value such as that of: echo "whsec_$(openssl rand -base64 32)"'
            )

    @property
    def id(self) -> str:
        return f"hdl_{self.name or hashlib.sha256(self.url.encode()).hexdigest()[:16]}"


class Webhooks(Section, frozen=True, kw_only=True):
    register: Annotated[Literal["admin", "users", "all"], about("Who may register handlers.")] = "admin"
    retry_schedule: Annotated[
        tuple[Duration, ...], about("One attempt for each entry, and the wait after its failure.")
    ] = tuple(map(Duration, (1, 5, 30, 120, 600, 3600, 21600, 86400)))
    timeout: Annotated[Duration, about("How long a handler has to answer.")] = Duration(30)
    concurrency: Annotated[int, about("Deliveries at once, per handler and process.", ge=1, le=256)] = 16
    max_backlog: Annotated[
        int,
        about(
            "Events kept as dead letters for a handler while it is disabled; at most 64 MiB of them.", ge=0
        ),
    ] = 10_000
    allow_networks: Annotated[
        tuple[str, ...], about("CIDRs exempt from the rule of public HTTPS, such as `10.0.0.0/8`.")
    ] = ()
    ca: Annotated[Path | None, about("PEM file of authorities to trust beside the system's.")] = None
    handlers: Annotated[tuple[DeclaredHandler, ...], about("Handlers that count as an admin's.")] = ()

    def __post_init__(self) -> None:
        if not 0 < len(self.retry_schedule) <= 50:
            raise Invalid("retry_schedule", because="needs 1 to 50 entries")
        self.networks()
        for index, handler in enumerate(self.handlers):
            for earlier in self.handlers[:index]:
                if handler.id == earlier.id:
                    raise Invalid("handlers", index, because="needs a name of its own")
                if shared := set(handler.actions) & set(earlier.actions):
                    raise Invalid(
                        "handlers", index, "actions", because=f"'{min(shared)}' has a handler already"
                    )

    def networks(self) -> list[IPv4Network | IPv6Network]:
        return networks_in(self.allow_networks)

    def secrets(self) -> Iterator[str]:
        for handler in self.handlers:  # Slack's secret is the URL's path
            yield from (handler.secret or "", *url_secrets(handler.url))
            yield URL(handler.url).path if handler.format == "slack" else ""


def _is_secret(text: str) -> bool:
    try:
        return (
            text.startswith("whsec_") and len(base64.b64decode(text[6:], validate=True)) >= MIN_SECRET_BYTES
        )
    except ValueError:
        return False
