"""A client's request to an OAuth endpoint, and how one is turned down."""

from urllib.parse import parse_qs

from msgspec import Struct

from gateway.base.errors import RequestError

MAX_PARAMETERS = 50


class OAuthError(RequestError):
    """`code` is one of RFC 6749's."""

    def __init__(self, code: str, message: str, status: int = 400, redirect_uri: str | None = None) -> None:
        super().__init__(code, message)
        self.status = status
        self.redirect_uri = redirect_uri  # the client's own, if the request has shown one


class ClientRequest(Struct, frozen=True):
    values: dict[str, list[str]]
    authorization: str = ""  # the header

    @classmethod
    def parse(cls, encoded: str, authorization: str = "") -> "ClientRequest":
        try:
            values = parse_qs(encoded, max_num_fields=MAX_PARAMETERS)
        except ValueError:
            raise OAuthError("invalid_request", f"There are more than {MAX_PARAMETERS} parameters") from None
        if any(len(set(each)) > 1 for each in values.values()):
            raise OAuthError("invalid_request", "A parameter is given twice")
        return cls({name: each[:1] for name, each in values.items()}, authorization)

    def get(self, name: str) -> str:
        return self.values.get(name, [""])[0]

    @property
    def client_id(self) -> str:
        from authlib.oauth2.rfc6749.util import extract_basic_authorization  # it takes a while to import

        return extract_basic_authorization({"Authorization": self.authorization})[0] or self.get("client_id")
