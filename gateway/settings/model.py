"""Every configuration key, declared once. The JSON Schema and the reference are generated from here."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from yarl import URL

from gateway.principal import Kind, Principal, Role
from gateway.redaction import is_secret_key
from gateway.settings.document import Duration, Invalid

RESERVED_NAMES = ("action", "handler", "trigger", "memory")
# A shortened tool name keeps its whole prefix, "__", one character, "_" and eight of a hash.
NAME_ROOM = 12
MIN_SECRET_LENGTH = 16

_UPSTREAM_NAME = re.compile(r"[a-z0-9-]+(_[a-z0-9-]+)*")
_PREFIX = re.compile(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*")
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_OWN_HEADERS = ("content-type", "content-length", "accept", "mcp-session-id", "mcp-protocol-version")
_TAKEN_PATHS = ("health", "ready", "v1", "console", "metrics", "openapi.json", ".well-known")


def about(description: str, *, ge: int | None = None, le: int | None = None) -> Meta:
    return Meta(description=description, ge=ge, le=le)


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


def _web_url(text: str, *key: str | int) -> URL:
    try:
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and url.port and " " not in text:
            return url
    except ValueError:
        pass
    raise Invalid(*key, because="expected a URL such as https://host:port/path")


def _redis_url(text: str) -> URL | None:
    try:
        url = URL(text)
    except ValueError:
        return None
    return (
        url
        if url.scheme in ("redis", "rediss") and url.host and re.fullmatch(r"/?[0-9]*", url.path)
        else None
    )


class Tls(Section, frozen=True, kw_only=True):
    cert: Annotated[Path, about("PEM certificate chain.")]
    key: Annotated[Path, about("PEM private key, without a passphrase.")]


class Cors(Section, frozen=True, kw_only=True):
    allow_origins: Annotated[
        tuple[str, ...],
        about("Browser origins that may call. Loopback and `public_url` always may; `*` admits all."),
    ] = ()

    def __post_init__(self) -> None:
        for index, origin in enumerate(self.allow_origins):
            if origin != "*" and _web_url(origin, "allow_origins", index).path != "/":
                raise Invalid("allow_origins", index, because="an origin has no path; remove it")


class Server(Section, frozen=True, kw_only=True):
    host: Annotated[str, about("Address to listen on.")] = "127.0.0.1"
    port: Annotated[int, about("Port to listen on; 0 takes a free one.", ge=0, le=65535)] = 3000
    path: Annotated[str, about("Path of the MCP endpoint.")] = "/mcp"
    name: Annotated[str, about("`serverInfo.name`.")] = "mcp-gateway"
    public_url: Annotated[
        str | None, about("Where clients reach the gateway; `http://localhost:<port>` if unset.")
    ] = None
    max_tool_name: Annotated[
        int,
        about("Longest prefixed name. Clients add a prefix of their own, within 60 or 64.", ge=16, le=128),
    ] = 48
    tls: Annotated[Tls | None, about("Serve HTTPS.")] = None
    cors: Cors = field(default_factory=Cors)
    workers: Annotated[int, about("Processes that share the port.", ge=1, le=256)] = 1
    drain: Annotated[Duration, about("How long running calls may take to finish at shutdown.")] = Duration(10)
    debug: Annotated[bool, about("Log requests, sessions, negotiation and responses, secrets masked.")] = (
        False
    )

    def __post_init__(self) -> None:
        if not self.host.strip():
            raise Invalid("host", because="is empty; write 0.0.0.0 to listen on every interface")
        if not re.fullmatch(r"(/[A-Za-z0-9._~-]+)+", self.path):
            raise Invalid("path", because="expected a path such as /mcp, with no slash at the end")
        if self.path.split("/")[1] in _TAKEN_PATHS:
            raise Invalid("path", because="the gateway serves something else there; use a path such as /mcp")
        if self.public_url is not None:
            url = _web_url(self.public_url, "public_url")
            if url.query_string or url.fragment or url.user:
                raise Invalid("public_url", because="must have no user, query or fragment")


class Token(Section, frozen=True, kw_only=True):
    token: Annotated[str, about("The bearer token; take it from a variable.")]
    principal: Annotated[str, about("Who presents it.")]
    kind: Annotated[Kind, about("A person or an agent.")] = "user"
    owner: Annotated[str | None, about("An agent's user.")] = None
    groups: Annotated[tuple[str, ...], about("The principal's groups.")] = ()
    roles: Annotated[tuple[Role, ...], about("Roles, which only users can hold.")] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[!-~]+", self.token):
            raise Invalid("token", because="must be visible ASCII, not empty and without spaces")
        if flaw := self.as_principal(None).flaw():
            raise Invalid(flaw[0], because=flaw[1])

    def as_principal(self, credential: str | None) -> Principal:
        return Principal(self.principal, self.kind, self.owner, self.groups, self.roles, credential)


class Auth(Section, frozen=True, kw_only=True):
    anonymous: Annotated[
        bool, about("Admit MCP callers without a credential, all as the principal `anonymous`.")
    ] = False
    tokens: Annotated[tuple[Token, ...], about("Static bearer tokens.")] = ()

    def __post_init__(self) -> None:
        for index, token in enumerate(self.tokens):
            for earlier in self.tokens[:index]:
                if token.token == earlier.token:
                    raise Invalid("tokens", index, "token", because="is the same as an earlier token")
                same_id = token.principal == earlier.principal
                if same_id and (token.kind, token.owner) != (earlier.kind, earlier.owner):
                    raise Invalid(
                        "tokens", index, because=f"gives '{token.principal}' a second kind or owner"
                    )


class Upstream(Section, frozen=True, kw_only=True):
    url: Annotated[str | None, about("Address of an HTTP server. Give this or `command`.")] = None
    headers: Annotated[dict[str, str], about("Sent with every request to `url`.")] = {}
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
        kind, others = ("url", ("args", "env", "cwd", "isolation")) if self.url else ("command", ("headers",))
        for key in others:
            if getattr(self, key):
                raise Invalid(key, because=f"has no effect on an upstream with '{kind}'; remove it")
        if self.prefix and not _PREFIX.fullmatch(self.prefix):
            raise Invalid("prefix", because="use letters, digits, - and single _ between them")
        if self.url is not None:
            self._check_http(_web_url(self.url, "url"))
        elif self.protocol == "sse":
            raise Invalid("protocol", because="'sse' is an HTTP transport; use 'legacy' for a stdio server")
        elif not self.command or "\0" in "".join((self.command, *self.args, *self.env, *self.env.values())):
            raise Invalid("command", because="must name a program, with no NUL in it, its args or its env")

    @property
    def relays_roots(self) -> bool:
        """A server on the gateway's own machine may take the roots it asks for at start-up as
        permission, and a client could then widen what the operator allowed."""
        return self.roots == "always" or (self.roots is None and self.url is not None)

    def _check_http(self, url: URL) -> None:
        for name, value in self.headers.items():
            if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
                raise Invalid("headers", name, because="is not a legal HTTP header; look for a line break")
            if name.lower() in _OWN_HEADERS:
                raise Invalid("headers", name, because="is set by the gateway; remove it")
            if name.lower() == "authorization" and (url.user or url.password):
                raise Invalid("headers", name, because="the URL has a user name too; remove one of them")

    def secrets(self) -> Iterator[str]:
        for value in self.headers.values():
            yield from (value, value.rpartition(" ")[2])
        yield from (value for name, value in self.env.items() if is_secret_key(name) or "KEY" in name)
        if self.url is not None:
            yield from (URL(self.url).password or "", *URL(self.url).query.values())


class Sessions(Section, frozen=True, kw_only=True):
    timeout: Annotated[
        Duration,
        about("Idle life of a legacy session. Long, because many clients never recover from a 404."),
    ] = Duration(86400)
    require: Annotated[bool, about("Refuse legacy requests that have no session.")] = False
    adopt_client_ids: Annotated[bool, about("Accept an unknown session id as a new session.")] = False


class ListCache(Section, frozen=True, kw_only=True):
    ttl_ms: Annotated[int, about("How long lists stay fresh, unless an upstream says less.", ge=0)] = 60000
    scope: Annotated[
        Literal["public", "private"], about("Cache scope of lists that are the same for every caller.")
    ] = "public"


class Activity(Section, frozen=True, kw_only=True):
    retention: Annotated[Duration, about("How long events are kept.")] = Duration(30 * 86400)
    arguments: Annotated[
        Literal["redacted", "full", "none"],
        about("What is kept of a call's arguments. `redacted` masks what looks secret, and truncates."),
    ] = "redacted"


class Limits(Section, frozen=True, kw_only=True):
    request_bytes: Annotated[int, about("Largest request body.", ge=1)] = 16 << 20
    response_bytes: Annotated[int, about("Largest message from an upstream.", ge=1)] = 64 << 20
    json_depth: Annotated[int, about("Deepest nesting in a request.", ge=1, le=500)] = 128
    batch: Annotated[int, about("Most messages in a batch.", ge=1)] = 100
    requests_per_second: Annotated[int, about("Per principal and process; beyond it, 429.", ge=1)] = 500
    open_requests: Annotated[
        int, about("Calls and streams open at once, per principal and process; beyond it, 429.", ge=1)
    ] = 10_000


class Settings(Section, frozen=True, kw_only=True):
    server: Server = field(default_factory=Server)
    store: Annotated[
        str, about("`sqlite:///relative/path`, `sqlite:////absolute/path`, `redis://` or `rediss://`.")
    ] = "sqlite:///data/gateway.db"
    secret: Annotated[
        str | None, about("Seals the handles given to clients; generated into the store if unset.")
    ] = None
    auth: Auth = field(default_factory=Auth)
    upstreams: Annotated[
        dict[str, Upstream], about("The MCP servers, by name: lower case, digits, `-` and single `_`.")
    ]
    instructions: Annotated[str, about("Your own guidance for models, given before the upstreams'.")] = ""
    sessions: Sessions = field(default_factory=Sessions)
    list_cache: ListCache = field(default_factory=ListCache)
    activity: Activity = field(default_factory=Activity)
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"sqlite:///.+", self.store, re.IGNORECASE) and _redis_url(self.store) is None:
            raise Invalid("store", because="expected sqlite:///path, or redis://[:password@]host[:port][/db]")
        if self.secret is not None and len(self.secret) < MIN_SECRET_LENGTH:
            raise Invalid("secret", because=f"must have at least {MIN_SECRET_LENGTH} characters")
        longest = self.server.max_tool_name - NAME_ROOM
        for name, upstream in self.upstreams.items():
            if not _UPSTREAM_NAME.fullmatch(name):
                raise Invalid("upstreams", name, because="use lower case, digits, - and single _ in a name")
            if name in RESERVED_NAMES:
                raise Invalid("upstreams", name, because="is reserved for built-in tools; pick another name")
            if len(name if upstream.prefix is None else upstream.prefix) > longest:
                raise Invalid(
                    "upstreams", name, "prefix", because=f"set a prefix of at most {longest} characters"
                )

    def secrets(self) -> Iterator[str]:
        """Values that must never be logged or recorded."""
        yield self.secret or ""
        if redis := _redis_url(self.store):
            yield from (redis.password or "", redis.raw_password or "")
        yield from (token.token for token in self.auth.tokens)
        for upstream in self.upstreams.values():
            yield from upstream.secrets()
