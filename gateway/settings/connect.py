"""An upstream's `connect`: how people give it their own accounts."""

import re
from typing import Annotated, ClassVar, Literal

from gateway.settings.auth import SecretMethod, check_scopes
from gateway.settings.document import Invalid
from gateway.settings.section import Section, about, networks_in, protected_url, web_url

PLACEHOLDER = "{token}"


class ConnectOAuth(Section, frozen=True, kw_only=True):
    client_id: Annotated[str | None, about("A client that you registered; else the gateway makes one.")] = (
        None
    )
    client_secret: Annotated[str | None, about("Its secret.")] = None
    auth_method: Annotated[
        SecretMethod | None, about("How the secret is sent; as the provider's metadata says if unset.")
    ] = None
    scopes: Annotated[
        tuple[str, ...] | None, about("The scopes to ask for at first; those that the server names if unset.")
    ] = None
    issuer: Annotated[str | None, about("The authorization server; the server's first if unset.")] = None
    authorize_url: Annotated[str | None, about("Its authorization endpoint; discovered if unset.")] = None
    token_url: Annotated[str | None, about("Its token endpoint; discovered if unset.")] = None
    revoke_url: Annotated[str | None, about("Its revocation endpoint; discovered if unset.")] = None
    resource: Annotated[str | None, about('RFC 8707 `resource`; discovered if unset, none if `""`.')] = None
    client_metadata_url: Annotated[
        str | None, about('Where you publish a copy of the gateway\'s client document; `""` to use none.')
    ] = None
    allow_networks: Annotated[
        tuple[str, ...],
        about("CIDRs exempt from the public-HTTPS rule, for addresses that the server names."),
    ] = ()

    def __post_init__(self) -> None:
        for key in ("issuer", "authorize_url", "token_url", "revoke_url"):
            protected_url(getattr(self, key), key)
        if self.client_metadata_url:
            url = web_url(self.client_metadata_url, "client_metadata_url")
            if url.scheme != "https" or url.path == "/":
                raise Invalid("client_metadata_url", because="must be https://, and have a path")
        for key in ("client_secret", "auth_method"):
            if getattr(self, key) and not self.client_id:
                raise Invalid(key, because="needs 'client_id' beside it")
        check_scopes(self.scopes or (), "scopes")
        networks_in(self.allow_networks)

    @property
    def written_urls(self) -> list[str]:
        return [url for url in (self.issuer, self.authorize_url, self.token_url, self.revoke_url) if url]


class ConnectToken(Section, frozen=True, kw_only=True):
    env: Annotated[str | None, about("For `command`: the variable that gets the token.")] = None
    header: Annotated[str | None, about("For `url`: the header that gets it; `Authorization` if unset.")] = (
        None
    )
    format: Annotated[
        str | None,
        about("The value; if unset, `Bearer {token}` in `Authorization`, and `{token}` elsewhere."),
    ] = None
    help: Annotated[str, about("Tells people where to get a token.")] = ""

    SENTENCE: ClassVar[str] = "help"

    def __post_init__(self) -> None:
        if self.format is not None and (PLACEHOLDER not in self.format or not self.format.isprintable()):
            raise Invalid(
                "format", because=f'must be one line with {PLACEHOLDER} in it, like "Bearer {PLACEHOLDER}"'
            )
        if self.env is not None and not re.fullmatch(r"[^=\0]+", self.env):
            raise Invalid("env", because="expected a variable's name")

    @property
    def header_name(self) -> str:
        return (self.header or "Authorization").title()

    def value(self, token: str) -> str:
        is_bearer = self.env is None and self.header_name == "Authorization"
        return (self.format or "Bearer " * is_bearer + PLACEHOLDER).replace(PLACEHOLDER, token)


class Connect(Section, frozen=True, kw_only=True):
    by: Annotated[
        Literal["user", "admin"], about("Each person connects their own account, or one admin does for all.")
    ] = "user"
    oauth: Annotated[ConnectOAuth | None, about("They sign in at the server's provider; `{}` will do.")] = (
        None
    )
    token: Annotated[ConnectToken | None, about("They paste a token.")] = None

    def __post_init__(self) -> None:
        if self.oauth is None and self.token is None:
            raise Invalid(because="needs `oauth: {}` for a sign-in, or `token: {}` for a pasted token")
