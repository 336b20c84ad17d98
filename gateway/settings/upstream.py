"""One entry of the `upstreams` section."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec.structs import asdict, replace
from yarl import URL

from gateway.base.redaction import is_secret_key
from gateway.settings.auth import OAuthClient, check_scopes
from gateway.settings.connect import Connect
from gateway.settings.document import Duration, Invalid
from gateway.settings.section import (
    HEADER_NAME,
    Section,
    about,
    check_headers,
    check_proxy,
    protected_url,
    url_secrets,
    web_url,
)
from gateway.settings.tools import ToolOverride, check_overrides

_PREFIX = re.compile(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*")
OWN_HEADERS = (
    "content-type",
    "content-length",
    "accept",
    "mcp-session-id",
    "mcp-protocol-version",
    "x-gateway-identity",
)
# Every other key can change which server, account or data a call reaches.
_NOT_DESTINATION = (
    "isolation",
    "roots",
    "protocol",
    "prefix",
    "timeout",
    "unlisted_tools",
    "max_sessions",
    "idle_timeout",
    "pin",
    "tools",  # a held call's own fixed arguments are checked instead
)
_HTTP_ONLY = ("headers", "oauth", "forward_identity", "tls", "proxy")


class UpstreamOAuth(OAuthClient, frozen=True, kw_only=True):
    token_url: Annotated[str, about("The token endpoint.")]
    scopes: Annotated[tuple[str, ...], about("The scopes to ask for.")] = ()
    resource: Annotated[str | None, about('RFC 8707 `resource`; `url` if unset, none if `""`.')] = None
    audience: Annotated[str | None, about("The `audience` parameter that Auth0 wants.")] = None

    def __post_init__(self) -> None:
        protected_url(self.token_url, "token_url")
        check_scopes(self.scopes, "scopes")


class UpstreamTls(Section, frozen=True, kw_only=True):
    ca: Annotated[Path | None, about("PEM file of the authorities to trust instead of the system's.")] = None
    cert: Annotated[Path | None, about("PEM client certificate chain.")] = None
    key: Annotated[Path | None, about("Its private key, unless `cert` holds it too.")] = None

    def __post_init__(self) -> None:
        if self.key and not self.cert:
            raise Invalid("key", because="needs 'cert' beside it")


class UpstreamSettings(Section, frozen=True, kw_only=True):
    url: Annotated[str | None, about("Address of an HTTP server. Give this or `command`.")] = None
    headers: Annotated[dict[str, str], about("Sent with every request to `url`.")] = {}
    oauth: Annotated[UpstreamOAuth | None, about("Get an access token by client credentials.")] = None
    connect: Annotated[Connect | None, about("People connect their own accounts.")] = None
    forward_identity: Annotated[
        bool, about("Name the caller in a short-lived signed JWT, in `X-Gateway-Identity`.")
    ] = False
    tls: Annotated[
        UpstreamTls | None, about("For `url`, and beside the system's trust for its provider.")
    ] = None
    proxy: Annotated[str | None, about("For `url` and its provider, in place of the top-level one.")] = None
    command: Annotated[str | None, about("Program of a stdio server.")] = None
    args: Annotated[tuple[str, ...], about("Its arguments.")] = ()
    env: Annotated[dict[str, str], about("Its environment, on top of `PATH`, `HOME` and the locale.")] = {}
    cwd: Annotated[Path | None, about("Its working directory; the config file's if unset.")] = None
    isolation: Annotated[
        Literal["principal", "shared", "session"] | None,
        about("Who shares a process; `principal` if unset. Under `session`, sessionless callers get that."),
    ] = None
    roots: Annotated[
        Literal["always", "in_call", "never"] | None,
        about("When it may have a client's roots; if unset, `always` for `url` and `in_call` for `command`."),
    ] = None
    protocol: Annotated[
        Literal["auto", "modern", "legacy", "sse"],
        about("`auto` detects it, and uses the caller's era if the server speaks both."),
    ] = "auto"
    prefix: Annotated[
        str | None, about('Put before tool and prompt names; the upstream\'s name if unset, none if `""`.')
    ] = None
    timeout: Annotated[Duration, about("Longest call, not counting the time a person takes to answer.")] = (
        Duration(300)
    )
    unlisted_tools: Annotated[
        Literal["refuse", "forward"], about("What happens to a call to a tool that it does not list.")
    ] = "refuse"
    pin: Annotated[
        Literal["off", "warn", "enforce"],
        about("A changed tool, prompt or instruction is recorded by `warn`, and also withheld by `enforce`."),
    ] = "warn"
    tools: Annotated[dict[str, ToolOverride], about("Overrides, by a tool's original name or a glob.")] = {}
    max_sessions: Annotated[
        int | None,
        about("Most sessions or processes at once; if unset, 2,000 for `url` and 64 for `command`.", ge=4),
    ] = None
    idle_timeout: Annotated[Duration, about("When a principal's unused session or process is ended.")] = (
        Duration(3600)
    )

    def __post_init__(self) -> None:
        if (self.url is None) == (self.command is None):
            raise Invalid(because="needs either 'url' (an HTTP server) or 'command' (a stdio server)")
        kind, others = ("url", ("args", "env", "cwd", "isolation")) if self.url else ("command", _HTTP_ONLY)
        for key in others:
            if getattr(self, key):
                raise Invalid(key, because=f"has no effect on an upstream with '{kind}'; remove it")
        if self.prefix and not _PREFIX.fullmatch(self.prefix):
            raise Invalid("prefix", because="use letters, digits, - and single _ between them")
        if self.url is not None:
            self._check_http(web_url(self.url, "url"))
        elif self.protocol == "sse":
            raise Invalid("protocol", because="'sse' is an HTTP transport; use 'legacy' for a stdio server")
        elif not self.command or "\0" in "".join((self.command, *self.args, *self.env, *self.env.values())):
            raise Invalid("command", because="must name a program, with no NUL in it, its args or its env")
        if self.connect is not None:
            self._check_connect(self.connect)
        check_overrides(self.tools)

    def shares_sessions_with(self, other: "UpstreamSettings") -> bool:
        """Whether they differ only in what is made of the server's lists."""
        return replace(self, pin=other.pin, tools=other.tools) == other

    def prefix_for(self, name: str) -> str:
        return name if self.prefix is None else self.prefix

    @property
    def relays_roots(self) -> bool:
        """A server on the gateway's own machine may take the roots it asks for at start-up as
        permission, and a client could then widen what the operator allowed."""
        return self.roots == "always" or (self.roots is None and self.url is not None)

    @property
    def destination(self) -> dict[str, object]:
        """Only the keys that are set, so that it stays the same when a release adds one."""
        # Each stored token is checked against the other keys of `connect`.
        given = asdict(self) | {"connect": self.connect and self.connect.by}
        return {key: value for key, value in given.items() if value and key not in _NOT_DESTINATION}

    def _check_http(self, url: URL) -> None:
        check_proxy(self.proxy)
        if self.oauth and (url.user or "authorization" in map(str.lower, self.headers)):
            raise Invalid("oauth", because="the URL or `headers` has a credential too; remove one of them")
        check_headers(self.headers, url, OWN_HEADERS)

    def _check_connect(self, connect: Connect) -> None:
        token = connect.token
        if self.url is None:
            if connect.oauth or token is None or token.env is None or token.header:
                raise Invalid("connect", because="a stdio server takes only `token: {env: NAME}`")
            if token.env in self.env:
                raise Invalid("env", token.env, because="is set by `connect`; remove it")
            if connect.by == "user" and self.isolation == "shared":
                raise Invalid("isolation", because="people with their own tokens cannot share a process")
            return
        if token and token.env:
            raise Invalid("connect", "token", "env", because="is for `command`; use `header` with `url`")
        if token and (
            not HEADER_NAME.fullmatch(token.header_name) or token.header_name.lower() in OWN_HEADERS
        ):
            raise Invalid("connect", "token", "header", because="is not a header that a token can go in")
        filled = {token and token.header_name, connect.oauth and "Authorization"}
        written = {*map(str.title, self.headers)}
        if filled & (written | {"Authorization"} if self.oauth or URL(self.url).user else written):
            raise Invalid(
                "connect", because="the URL, `headers` or `oauth` has that credential too; remove it"
            )

    @property
    def token_recipient(self) -> object:
        """Who gets a connection's token. A token is never given to any other."""
        plain = {name: value for name, value in self.env.items() if not _is_secret_variable(name)}
        return self.url or (self.command, self.args, plain)

    def secrets(self) -> Iterator[str]:
        for client in (self.oauth, self.connect and self.connect.oauth):
            yield (client and client.client_secret) or ""
        for value in self.headers.values():
            yield from (value, value.rpartition(" ")[2])
        yield from (value for name, value in self.env.items() if _is_secret_variable(name))
        yield from (*url_secrets(self.url), *url_secrets(self.proxy))
        for override in self.tools.values():
            fixed = override.arguments.items()
            yield from (value for name, value in fixed if isinstance(value, str) and is_secret_key(name))


def _is_secret_variable(name: str) -> bool:
    return is_secret_key(name) or "KEY" in name
