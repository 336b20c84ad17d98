"""Has authlib judge each request. It cannot wait for a store, so it is given the records that a request
names, and whatever follows from its verdict is written afterwards."""

import hmac
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from authlib.oauth2 import AuthorizationServer, OAuth2Error, OAuth2Request
from authlib.oauth2.rfc6749 import AuthorizationCodeMixin, ClientMixin, TokenMixin, grants
from authlib.oauth2.rfc6749.requests import OAuth2Payload
from authlib.oauth2.rfc7636 import CodeChallenge
from authlib.oauth2.rfc8628 import DEVICE_CODE_GRANT_TYPE, DeviceCodeGrant, DeviceCredentialMixin
from authlib.oauth2.rfc8628.endpoint import create_string_user_code

from gateway.auth.keys import digest
from gateway.auth.oauth_server.clients import AUTH_METHODS, COMMAND_LINE, Client
from gateway.auth.oauth_server.codes import Code, DeviceCode
from gateway.auth.oauth_server.grants import Grant
from gateway.auth.oauth_server.redirects import matches
from gateway.auth.oauth_server.requests import ClientRequest, OAuthError

new_user_code = create_string_user_code


def check_authorization(request: ClientRequest, client: Client) -> str:
    """Returns where to send the answer."""
    with _translated():
        grant = _Server(client).get_consent_grant(_Request(request), end_user=True)
    assert grant.redirect_uri is not None
    return grant.redirect_uri


def check_token_request(
    request: ClientRequest, client: Client | None, found: Code | Grant | DeviceCode | None, now: float
) -> None:
    """`found` is what the request's code or refresh token stands for."""
    with _translated():
        _Server(client, found, now).get_token_grant(_Request(request)).validate_token_request()


def authenticate(request: ClientRequest, client: Client | None) -> None:
    with _translated():
        _Server(client).authenticate_client(_Request(request), AUTH_METHODS)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OAuth2Error as error:
        code = error.error or "invalid_request"
        message = error.get_error_description() or code.replace("_", " ").capitalize()
        raise OAuthError(code, message.rstrip("."), error.status_code, error.redirect_uri) from None


class _Payload(OAuth2Payload):
    def __init__(self, request: ClientRequest) -> None:
        self._request = request

    @property
    def data(self) -> Mapping[str, str]:
        # The gateway has no scopes, and clients send those of other servers all the same.
        return {name: values[0] for name, values in self._request.values.items() if name != "scope"}

    @property
    def datalist(self) -> Mapping[str, list[str]]:
        return self._request.values


class _Request(OAuth2Request[Any, Any]):
    def __init__(self, request: ClientRequest) -> None:
        # The settings have made sure of HTTPS, which may well end at a proxy.
        super().__init__("POST", "https://gateway/", headers={"Authorization": request.authorization})
        self.payload = _Payload(request)

    @property
    def form(self) -> Mapping[str, str]:
        return self.payload.data


class _Client(ClientMixin):
    def __init__(self, client: Client) -> None:
        self._client = client

    def get_client_id(self) -> str:
        return self._client.id

    def get_default_redirect_uri(self) -> str | None:
        return self._client.redirect_uris[0] if len(self._client.redirect_uris) == 1 else None

    def get_allowed_scope(self, scope: str | None) -> str:
        return ""

    def check_redirect_uri(self, redirect_uri: str) -> bool:
        return any(matches(redirect_uri, registered) for registered in self._client.redirect_uris)

    def check_client_secret(self, client_secret: str) -> bool:
        return hmac.compare_digest(digest(client_secret), self._client.secret_digest or "")

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        return (method == "none") == (self._client.secret_digest is None)

    def check_response_type(self, response_type: str) -> bool:
        return True

    def check_grant_type(self, grant_type: str) -> bool:
        return grant_type != DEVICE_CODE_GRANT_TYPE or self._client == COMMAND_LINE


class _Code(AuthorizationCodeMixin):
    code_challenge_method = "S256"

    def __init__(self, code: Code, request: OAuth2Request[Any, Any]) -> None:
        self.code_challenge = code.challenge
        # OAuth 2.1 has a token request leave it out, and has it checked for the clients that still send it.
        self._redirect_uri = code.consent.redirect_uri if request.payload.redirect_uri else None

    def get_redirect_uri(self) -> str | None:
        return self._redirect_uri


class _RefreshToken(TokenMixin):
    def __init__(self, grant: Grant) -> None:
        self._grant = grant

    def check_client(self, client: _Client) -> bool:
        return client.get_client_id() == self._grant.client_id


class _DeviceCode(DeviceCredentialMixin):
    def __init__(self, device: DeviceCode, now: float) -> None:
        self._device = device
        self._now = now

    def get_client_id(self) -> str:
        return COMMAND_LINE.id

    def get_user_code(self) -> str:
        return self._device.user_code

    def is_expired(self) -> bool:
        return self._device.expires <= self._now


class _OnlyS256(CodeChallenge):
    SUPPORTED_CODE_CHALLENGE_METHOD = ["S256"]

    def is_code_challenge_required(self, request: OAuth2Request[Any, Any]) -> bool:
        return True


class _CodeGrant(grants.AuthorizationCodeGrant[Any, Any, _Code]):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS
    server: "_Server"

    def query_authorization_code(self, code: str, client: _Client) -> _Code | None:
        found = self.server.found
        if isinstance(found, Code) and found.consent.client_id == client.get_client_id():
            return _Code(found, self.request)
        return None


class _RefreshGrant(grants.RefreshTokenGrant[Any, Any, _RefreshToken]):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS
    server: "_Server"

    def authenticate_refresh_token(self, refresh_token: str) -> _RefreshToken | None:
        return _RefreshToken(self.server.found) if isinstance(self.server.found, Grant) else None


class _DeviceGrant(DeviceCodeGrant[Any, Any, _DeviceCode]):
    server: "_Server"

    def query_device_credential(self, device_code: str) -> _DeviceCode | None:
        found = self.server.found
        return _DeviceCode(found, self.server.now) if isinstance(found, DeviceCode) else None

    def query_user_grant(self, user_code: str) -> tuple[Any, bool] | None:
        found = self.server.found
        assert isinstance(found, DeviceCode)
        return (found.consent, not found.denied) if found.consent or found.denied else None

    def should_slow_down(self, credential: _DeviceCode) -> bool:
        return False  # a poll costs one read


class _Server(AuthorizationServer[Any, Any, None]):
    def __init__(
        self, client: Client | None, found: Code | Grant | DeviceCode | None = None, now: float = 0
    ) -> None:
        super().__init__()
        self.found = found
        self.now = now
        self._client = client
        self.register_grant(_CodeGrant, [_OnlyS256()])
        self.register_grant(_RefreshGrant)
        self.register_grant(_DeviceGrant)

    def query_client(self, client_id: str) -> _Client | None:
        return _Client(self._client) if self._client and self._client.id == client_id else None

    def create_oauth2_request(self, request: OAuth2Request[Any, Any]) -> OAuth2Request[Any, Any]:
        return request

    def send_signal(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Nothing listens."""
