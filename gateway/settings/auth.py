"""The `auth` section."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from cryptography.exceptions import UnsupportedAlgorithm
from msgspec import field

from gateway.base.principal import Kind, Principal, Role
from gateway.settings.document import Duration, Invalid, Pem
from gateway.settings.section import Section, about, networks_in, protected_url

MIN_HMAC_BYTES = 32  # RFC 7518, 3.2
_SCOPE = r"[!#-\[\]-~]+"  # RFC 6749, 3.3
SecretMethod = Literal["client_secret_basic", "client_secret_post"]
ENTRA_ISSUERS = ("https://login.microsoftonline.", "https://sts.windows.net/")
Algorithm = Literal[
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "ES256",
    "ES384",
    "ES512",
    "EdDSA",
    "HS256",
    "HS384",
    "HS512",
]


class Token(Section, frozen=True, kw_only=True):
    token: Annotated[str, about("The bearer token; take it from a variable.")]
    principal: Annotated[str, about("Who presents it.")]
    name: Annotated[
        str | None, about("Activity calls it `token_<name>`; if unset, `token_<n>` by its place in the list.")
    ] = None
    kind: Annotated[Kind, about("A person or an agent.")] = "user"
    owner: Annotated[str | None, about("An agent's user.")] = None
    groups: Annotated[tuple[str, ...], about("The principal's groups.")] = ()
    roles: Annotated[tuple[Role, ...], about("Roles, which only users can hold.")] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[!-~]+", self.token):
            raise Invalid("token", because="must be visible ASCII, not empty and without spaces")
        if self.name is not None and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,59}", self.name):
            raise Invalid("name", because="use a letter, then up to 59 letters, digits, dots, - and _")
        if flaw := self.as_principal().flaw():
            raise Invalid(flaw[0], because=flaw[1])

    def as_principal(self) -> Principal:
        return Principal(self.principal, self.kind, self.owner, self.groups, self.roles)


class OAuthClient(Section, frozen=True, kw_only=True):
    client_id: Annotated[str, about("The gateway's client id there.")]
    client_secret: Annotated[str | None, about("Its secret.")] = None
    auth_method: Annotated[SecretMethod, about("How the secret is sent.")] = "client_secret_basic"


class Introspection(OAuthClient, frozen=True, kw_only=True):
    url: Annotated[str | None, about("The endpoint; discovered from the issuer if unset.")] = None

    def __post_init__(self) -> None:
        protected_url(self.url, "url")


class Login(OAuthClient, frozen=True, kw_only=True):
    scopes: Annotated[tuple[str, ...], about("Asked for beside `openid`.")] = ("profile", "email")
    offline_access: Annotated[
        bool,
        about("With `auth.oauth`, ask for that scope too if the provider has it, to confirm people later."),
    ] = True

    def __post_init__(self) -> None:
        check_scopes(self.scopes, "scopes")


class Roles(Section, frozen=True, kw_only=True):
    admin: Annotated[tuple[str, ...], about("The groups whose members are admins.")] = ()
    approver: Annotated[tuple[str, ...], about("The groups whose members are approvers.")] = ()
    auditor: Annotated[tuple[str, ...], about("The groups whose members are auditors.")] = ()

    def held_by(self, groups: Iterable[str]) -> tuple[Role, ...]:
        return tuple(role for role in get_args(Role) if not set(getattr(self, role)).isdisjoint(groups))


class Issuer(Section, frozen=True, kw_only=True):
    name: Annotated[str, about("Its principals are `<name>:<principal_claim>`.")] = "jwt"
    issuer: Annotated[str, about("The exact `iss` of its tokens.")]
    audience: Annotated[str, about("What `aud` must hold; usually the MCP endpoint's URL.")]
    jwks_url: Annotated[str | None, about("Its signing keys; discovered from the issuer if unset.")] = None
    secret: Annotated[str | None, about("Instead: the shared secret of HS256 tokens.")] = None
    public_key: Annotated[Pem | None, about("Instead: a PEM public key or certificate, or its file.")] = None
    algorithms: Annotated[
        tuple[Algorithm, ...], about("If empty, HS256 with `secret`, and otherwise all but HS*.")
    ] = ()
    ca: Annotated[Path | None, about("PEM file of a private authority for its HTTPS.")] = None
    principal_claim: Annotated[str, about("The claim that names the caller.")] = "sub"
    kind: Annotated[Kind, about("What its callers are.")] = "user"
    groups_claim: Annotated[str, about("The claim with their groups; dots reach nested ones.")] = "groups"
    roles: Roles = field(default_factory=Roles)
    role_scope: Annotated[
        str | None,
        about("If set, an access token has roles only with this scope. A sign-in always has them."),
    ] = None
    required_scopes: Annotated[tuple[str, ...], about("A token that lacks one of these gets 403.")] = ()
    introspection: Annotated[Introspection | None, about("Accept opaque tokens (RFC 7662).")] = None
    login: Annotated[Login | None, about("Offer sign-in to the console by OpenID Connect.")] = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,40}", self.name):
            raise Invalid("name", because="use up to 40 letters, digits, dots, - and _")
        for key in ("issuer", "audience", "principal_claim"):
            if not getattr(self, key).strip("/ "):
                raise Invalid(key, because="is empty")
        sources = [key for key in ("jwks_url", "secret", "public_key") if getattr(self, key) is not None]
        if len(sources) > 1:
            raise Invalid(sources[1], because=f"'{sources[0]}' already says how to verify; keep one of them")
        protected_url(self.jwks_url, "jwks_url")
        if self.login or (not self.introspection.url if self.introspection else not sources):
            protected_url(self.issuer, "issuer")
        if self.secret is not None and (
            len(self.secret.encode()) < MIN_HMAC_BYTES or "-----BEGIN" in self.secret
        ):
            raise Invalid(
                "secret", because=f"must have at least {MIN_HMAC_BYTES} bytes, and not be a PEM key"
            )
        if any(name.startswith("HS") != bool(self.secret) for name in self.algorithms):
            raise Invalid("algorithms", because="HS256, HS384 and HS512 go with 'secret', and only they do")
        if self.public_key is not None:
            self.verifying_key()
        if self.kind == "agent" and self.roles != Roles():
            raise Invalid("roles", because="an agent cannot hold roles")
        if self.kind == "agent" and self.login:
            raise Invalid("login", because="only users sign in to the console")
        check_scopes(self.required_scopes, "required_scopes")
        if self.role_scope is not None and not re.fullmatch(_SCOPE, self.role_scope):
            raise Invalid("role_scope", because="must be one scope, with no spaces or quotes")
        if self.role_scope in self.required_scopes:
            raise Invalid("role_scope", because="is in required_scopes, so every token would have roles")

    @property
    def is_entra(self) -> bool:
        return self.issuer.startswith(ENTRA_ISSUERS)

    @property
    def serves_clients(self) -> bool:
        """Whether an MCP client could be sent there to sign in."""
        return self.issuer.startswith(("https://", "http://"))

    @property
    def allowed_algorithms(self) -> tuple[str, ...]:
        asymmetric = tuple(name for name in get_args(Algorithm) if not name.startswith("HS"))
        return self.algorithms or (("HS256",) if self.secret else asymmetric)

    @property
    def has_separate_login(self) -> bool:
        """Whether the console is another application at the provider than the one that tokens are for."""
        return self.login is not None and self.login.client_id != self.audience

    def verifying_key(self) -> Any:
        from cryptography import x509  # it takes a while to import
        from cryptography.hazmat.primitives.serialization import load_pem_public_key

        pem = (self.public_key or "").encode()
        try:
            if b"BEGIN CERTIFICATE" in pem:
                return x509.load_pem_x509_certificate(pem).public_key()
            return load_pem_public_key(pem)
        except (ValueError, UnsupportedAlgorithm):
            raise Invalid("public_key", because="is not a PEM public key or certificate") from None


class OAuth(Section, frozen=True, kw_only=True):
    enabled: Annotated[bool, about("Be the authorization server of the gateway's own MCP endpoints.")] = False
    token_life: Annotated[Duration, about("Life of an access token.")] = Duration(3600)
    refresh_life: Annotated[Duration, about("A grant ends once it has not been refreshed for this long.")] = (
        Duration(30 * 86400)
    )
    allow_redirects: Annotated[
        tuple[str, ...],
        about("URI prefixes that clients may use. Loopback always may; empty admits any https or app URI."),
    ] = ()
    allow_networks: Annotated[
        tuple[str, ...], about("CIDRs exempt from the rule of public HTTPS, for clients' metadata documents.")
    ] = ()

    def __post_init__(self) -> None:
        if self.token_life < 1:
            raise Invalid("token_life", because="must be at least 1s")
        networks_in(self.allow_networks)
        for index, prefix in enumerate(self.allow_redirects):
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]*:[!-)+-~]*", prefix):
                raise Invalid(
                    "allow_redirects",
                    index,
                    because="expected a URI's start with no *, such as https://host/",
                )


class PersonalKeys(Section, frozen=True, kw_only=True):
    enabled: Annotated[bool, about("Let people make keys for their own agents.")] = False
    max: Annotated[int, about("Valid keys per person.", ge=1, le=100)] = 10
    life: Annotated[Duration, about("The longest life of one, and the usual.")] = Duration(90 * 86400)


class Auth(Section, frozen=True, kw_only=True):
    anonymous: Annotated[
        bool, about("Admit MCP callers without a credential, all as the principal `anonymous`.")
    ] = False
    tokens: Annotated[tuple[Token, ...], about("Static bearer tokens.")] = ()
    jwt: Annotated[tuple[Issuer, ...], about("Issuers of session JWTs and OAuth access tokens.")] = ()
    oauth: OAuth = field(default_factory=OAuth)
    personal_keys: PersonalKeys = field(default_factory=PersonalKeys)
    owner_seen: Annotated[
        Duration, about("A personal agent stops when its person has not been confirmed for this long.")
    ] = Duration(30 * 86400)

    def __post_init__(self) -> None:
        for index, token in enumerate(self.tokens):
            for earlier in self.tokens[:index]:
                if token.token == earlier.token:
                    raise Invalid("tokens", index, "token", because="is the same as an earlier token")
                if token.name is not None and token.name == earlier.name:
                    raise Invalid("tokens", index, "name", because="an earlier token has this name")
                same_id = token.principal == earlier.principal
                if same_id and (token.kind, token.owner) != (earlier.kind, earlier.owner):
                    raise Invalid(
                        "tokens", index, because=f"gives '{token.principal}' a second kind or owner"
                    )
        for index, issuer in enumerate(self.jwt):
            if issuer.name in (earlier.name for earlier in self.jwt[:index]):
                raise Invalid("jwt", index, "name", because="each issuer needs a name of its own")

    @property
    def has_personal_agents(self) -> bool:
        return self.oauth.enabled or self.personal_keys.enabled

    def warnings(self) -> Iterator[str]:
        """Set-ups that can make one person two principals, or give an agent its person's roles."""
        for index, each in enumerate(self.jwt):
            if each.roles != Roles() and each.serves_clients and not (each.role_scope or self.oauth.enabled):
                yield (
                    f"MCP clients that sign in at '{each.name}' hold tokens with their people's roles, so an "
                    "agent could approve calls; set `role_scope`, or turn on `auth.oauth`"
                )
            if each.is_entra and each.principal_claim == "sub" and each.has_separate_login:
                yield f"nobody can sign in to the console through '{each.name}'; set `principal_claim: oid`"
            for other in self.jwt[:index]:
                if other.issuer == each.issuer and other.kind == each.kind == "user":
                    yield (
                        f"'{other.name}' and '{each.name}' have the same issuer, so a person is two "
                        "principals who can approve each other's calls; make one `kind: agent`, or remove it"
                    )

    def secrets(self) -> Iterator[str]:
        yield from (token.token for token in self.tokens)
        for issuer in self.jwt:
            yield issuer.secret or ""
            yield from (
                client.client_secret or "" for client in (issuer.introspection, issuer.login) if client
            )


def check_scopes(scopes: tuple[str, ...], key: str) -> None:
    for index, scope in enumerate(scopes):
        if not re.fullmatch(_SCOPE, scope):
            raise Invalid(key, index, because="a scope has no spaces or quotes; list each by itself")
