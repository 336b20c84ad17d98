"""The configuration's keys, each declared once. The JSON Schema and the reference are generated from them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import field
from yarl import URL

from gateway.settings.auth import Auth
from gateway.settings.document import Duration, Invalid
from gateway.settings.section import Section, about, check_proxy, is_protected, url_secrets, web_url
from gateway.settings.slack import Slack
from gateway.settings.store_urls import check_store, store_secrets
from gateway.settings.tools import ToolsetSettings
from gateway.settings.upstream import UpstreamSettings
from gateway.settings.webhooks import Webhooks

RESERVED_NAMES = ("action", "handler", "trigger")
# A shortened tool name keeps its whole prefix, "__", one character, "_" and eight of a hash.
NAME_ROOM = 12
MIN_SECRET_LENGTH = 16
SHORTEST_TIMEOUT = 5  # of the common clients, in seconds: the OpenAI Agents SDK's

UPSTREAM_NAME = re.compile(r"[a-z0-9-]+(_[a-z0-9-]+)*")
_TAKEN_PATHS = ("health", "ready", "v1", "console", "metrics", "openapi.json", ".well-known")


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
            if origin != "*" and web_url(origin, "allow_origins", index).path != "/":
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
    metrics: Annotated[
        Literal["admin", "public"], about("Who may read `/metrics`; `admin` includes auditors.")
    ] = "admin"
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
            url = web_url(self.public_url, "public_url")
            if url.query_string or url.fragment or url.user:
                raise Invalid("public_url", because="must have no user, query or fragment")

    @property
    def base_url(self) -> str:
        """What every link starts with."""
        default = f"{'https' if self.tls else 'http'}://localhost:{self.port}"
        return str(URL(self.public_url or default)).rstrip("/")


class Policy(Section, frozen=True, kw_only=True):
    files: Annotated[tuple[Path, ...], about("Policy files. The first matching rule in them decides.")] = ()
    default: Annotated[
        Literal["allow", "deny"], about("For the tools, resources and prompts that no rule matches.")
    ] = "allow"


class ApprovalSettings(Section, frozen=True, kw_only=True):
    hold: Annotated[Duration, about("How long a call waits for a verdict before it gets a receipt.")] = (
        Duration(20)
    )
    wait: Annotated[Duration | None, about("The same for `action__wait`; `hold` if unset.")] = None
    notify: Annotated[
        Literal["all", "approvers", "none"],
        about("Whose legacy streams get `notifications/decisions/created`. `all` adds the requester's."),
    ] = "all"
    expire: Annotated[Duration, about("Life of a decision; it starts again on approval.")] = Duration(3600)
    dedupe: Annotated[
        Duration, about("How long after its result or denial an identical call gets the same again.")
    ] = Duration(60)
    max_pending: Annotated[
        int, about("Undecided calls per principal. One person's personal agents share it.", ge=1)
    ] = 100


class Embeddings(Section, frozen=True, kw_only=True):
    model: Annotated[str, about("A folder, or a name on the Hugging Face hub. Needs the `semantic` extra.")]


class MemorySettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[bool, about("Offer the `memory__*` tools.")] = True
    shared_writers: Annotated[Literal["users", "all", "admin"], about("Who may write shared memories.")] = (
        "users"
    )
    max_entries: Annotated[int, about("Per owner.", ge=1)] = 100_000
    embeddings: Annotated[
        Embeddings | None, about("Also search memories and tools by meaning, with a local ONNX model.")
    ] = None


class SessionSettings(Section, frozen=True, kw_only=True):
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
    stdout: Annotated[bool, about("Also write each event to standard output, as a line of JSON.")] = False


class Audit(Section, frozen=True, kw_only=True):
    retention: Annotated[Duration, about("How long audit records are kept.")] = Duration(365 * 86400)


class Limits(Section, frozen=True, kw_only=True):
    request_bytes: Annotated[int, about("Largest request body.", ge=1)] = 16 << 20
    response_bytes: Annotated[int, about("Largest message from an upstream.", ge=1)] = 64 << 20
    bytes_in_flight: Annotated[
        int,
        about("Requests and results that one process holds at once, shared between principals.", ge=1 << 20),
    ] = 256 << 20
    json_depth: Annotated[int, about("Deepest nesting in a request.", ge=1, le=500)] = 128
    json_values: Annotated[
        int, about("Most values in an MCP request, counted by its commas and opening brackets.", ge=1)
    ] = 1_000_000
    batch: Annotated[int, about("Most messages in a batch.", ge=1)] = 100
    requests_per_second: Annotated[int, about("Per principal and process; beyond it, 429.", ge=1)] = 500
    open_requests: Annotated[
        int, about("Calls and streams open at once, per principal and process; beyond it, 429.", ge=1)
    ] = 10_000


class Settings(Section, frozen=True, kw_only=True):
    server: Server = field(default_factory=Server)
    store: Annotated[
        str,
        about(
            "`sqlite:///relative/path`, `sqlite:////absolute/path`, `postgresql://`, `redis://` or `redis+sentinel://`."
        ),
    ] = "sqlite:///data/gateway.db"
    secret: Annotated[
        str | None, about("Encrypts clients' handles and stored tokens; generated into the store if unset.")
    ] = None
    proxy: Annotated[
        str,
        about("For requests to upstreams, identity providers, webhooks and Slack: `none`, `env` or a URL."),
    ] = "none"
    auth: Auth = field(default_factory=Auth)
    upstreams: Annotated[
        dict[str, UpstreamSettings],
        about("The MCP servers, by name: lower case, digits, `-` and single `_`."),
    ]
    toolsets: Annotated[
        dict[str, ToolsetSettings], about("Chosen tools at `/mcp/<name>`, by a name that is no upstream's.")
    ] = {}
    policy: Policy = field(default_factory=Policy)
    approvals: ApprovalSettings = field(default_factory=ApprovalSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    instructions: Annotated[str, about("Your own guidance for models, given before the upstreams'.")] = ""
    sessions: SessionSettings = field(default_factory=SessionSettings)
    list_cache: ListCache = field(default_factory=ListCache)
    activity: Activity = field(default_factory=Activity)
    audit: Audit = field(default_factory=Audit)
    webhooks: Webhooks = field(default_factory=Webhooks)
    slack: Annotated[Slack | None, about("Approvals in Slack.")] = None
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        check_store(self.store)
        if self.secret is not None and len(self.secret) < MIN_SECRET_LENGTH:
            raise Invalid("secret", because=f"must have at least {MIN_SECRET_LENGTH} characters")
        check_proxy(self.proxy)
        if self.auth.oauth.enabled and not is_protected(URL(self.server.base_url)):
            raise Invalid("auth", "oauth", "enabled", because="needs a server.public_url that is https://")
        if self.auth.oauth.enabled and self.server.path.split("/")[1] == "oauth":
            raise Invalid("server", "path", because="auth.oauth is served there; use a path such as /mcp")
        if self.slack and self.slack.signing_secret and self.server.path.split("/")[1] == "slack":
            raise Invalid("server", "path", because="Slack's requests go there; use a path such as /mcp")
        longest = self.server.max_tool_name - NAME_ROOM
        for name, upstream in self.upstreams.items():
            if not UPSTREAM_NAME.fullmatch(name):
                raise Invalid("upstreams", name, because="use lower case, digits, - and single _ in a name")
            if name in RESERVED_NAMES or (name == "memory" and self.memory.enabled):
                raise Invalid("upstreams", name, because="is reserved for built-in tools; pick another name")
            if len(upstream.prefix_for(name)) > longest:
                raise Invalid(
                    "upstreams", name, "prefix", because=f"set a prefix of at most {longest} characters"
                )
        for name in self.toolsets:
            if not UPSTREAM_NAME.fullmatch(name):
                raise Invalid("toolsets", name, because="use lower case, digits, - and single _ in a name")
            if name in self.upstreams:
                raise Invalid("toolsets", name, because="an upstream has that name and its URL; pick another")

    def secrets(self) -> Iterator[str]:
        """Values that must never be logged or recorded."""
        yield self.secret or ""
        yield from store_secrets(self.store)
        yield from url_secrets(self.proxy)
        yield from self.auth.secrets()
        yield from self.webhooks.secrets()
        yield from self.slack.secrets() if self.slack else ()
        for upstream in self.upstreams.values():
            yield from upstream.secrets()
