"""An OAuth and OpenID Connect provider on authlib. Whoever comes to it is signed in as `user`."""

import secrets
from collections import Counter
from functools import cache
from types import SimpleNamespace

import jwt
from aiohttp import web
from authlib.oauth2 import AuthorizationServer, OAuth2Request
from authlib.oauth2.rfc6749 import AuthorizationCodeMixin, ClientMixin, grants
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload
from authlib.oauth2.rfc7636 import CodeChallenge
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.servers.loopback import LoopbackServer

AUDIENCE = "https://mcp.example.com/mcp"
CLIENT = {"client_id": "gateway", "client_secret": "the client's secret: 100% odd"}
AUTH_METHODS = ["none", "client_secret_basic", "client_secret_post"]


@cache
def rsa_key(name):
    return rsa.generate_private_key(65537, 2048)


class Client(SimpleNamespace, ClientMixin):
    def get_client_id(self):
        return self.client_id

    def get_allowed_scope(self, scope):
        return scope or ""

    def check_client_secret(self, secret):
        return secret == self.client_secret

    def check_endpoint_auth_method(self, method, endpoint):
        return (method == "none") == (self.client_secret is None)

    def check_redirect_uri(self, uri):
        return uri.startswith(("http://127.0.0.1:", "http://localhost:", "https://localhost:"))

    def check_grant_type(self, kind):
        return True

    check_response_type = check_grant_type


class Code(SimpleNamespace, AuthorizationCodeMixin):
    def get_redirect_uri(self):
        return self.redirect_uri

    def get_scope(self):
        return getattr(self, "scope", "")


class CodeGrant(grants.AuthorizationCodeGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS

    def save_authorization_code(self, code, request):
        self.server.codes[code] = Code(code=code, **request.payload.data)

    def query_authorization_code(self, code, client):
        return self.server.codes.get(code)

    def delete_authorization_code(self, code):
        del self.server.codes[code.code]

    def authenticate_user(self, code):
        return code


class RefreshToken(Code):
    def check_client(self, client):
        return True


class RefreshGrant(grants.RefreshTokenGrant):
    """Each token works once, as with a provider that rotates them."""

    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS

    def authenticate_refresh_token(self, token):
        return self.server.refresh_tokens.pop(token, None)

    def authenticate_user(self, token):
        return token

    def revoke_old_credential(self, token):
        pass


class CredentialsGrant(grants.ClientCredentialsGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS[1:]


class Request(OAuth2Request):
    def __init__(self, http, form):
        super().__init__(http.method, str(http.url), headers=http.headers)
        self._query, self._form = dict(http.query), dict(form)
        self.payload = BasicOAuth2Payload(self._query | self._form)

    args = property(lambda self: self._query)
    form = property(lambda self: self._form)


class IdentityProvider(LoopbackServer, AuthorizationServer):
    def __init__(self, aiohttp_server, clock):
        LoopbackServer.__init__(self, aiohttp_server)
        AuthorizationServer.__init__(self)
        self.clock = clock
        self.url = f"http://127.0.0.1:{self.port}/realm"
        self.user, self.id_claims = {"sub": "ada", "groups": ["finance"]}, {}
        self.opaque_at_sign_in = False  # as the access token of Entra or Auth0 is to the gateway
        self.key_names, self.token_life = ["first"], 600
        for name in ("encrypting", "first"):
            rsa_key(name)  # now, or making it would stall the event loop while a gateway starts
        self.clients = {"gateway": Client(**CLIENT)}
        self.codes, self.opaque, self.issued, self.hits = {}, {}, [], Counter()
        self.register_grant(CodeGrant, [CodeChallenge()])
        self.refresh_tokens, self.userinfo, self.refreshes_id_tokens = {}, None, True
        self.beside_tokens = {}
        self.register_grant(CredentialsGrant)
        self.register_grant(RefreshGrant)
        self.register_token_generator("default", lambda **_: {"token_type": "Bearer"})

    def settings(self, **more):
        return {"name": "sso", "issuer": self.url, "audience": AUDIENCE, **more}

    def claims(self, **claims):
        claims = {"iss": self.url, "aud": AUDIENCE, "exp": self.clock.now() + 600, **self.user, **claims}
        return {name: value for name, value in claims.items() if value is not None}

    def jwt(self, key="first", kid=None, **claims):
        return jwt.encode(self.claims(**claims), rsa_key(key), "RS256", {"kid": kid or key})

    def opaque_token(self, **claims):
        self.opaque[token := secrets.token_urlsafe()] = {"active": True, **self.claims(**claims)}
        return token

    def query_client(self, client_id):
        return self.clients.get(client_id)

    def save_token(self, token, request):
        asked = request.payload.data
        scope = request.user.get_scope() if request.user else asked.get("scope")
        token["access_token"] = self.jwt(aud=asked.get("resource"), scope=scope, jti=secrets.token_hex(8))
        token["expires_in"] = self.token_life
        if "openid" in (scope or "").split():
            token["id_token"] = self.jwt(**{"aud": "gateway", "nonce": request.user.nonce} | self.id_claims)
            if self.opaque_at_sign_in:
                token["access_token"] = secrets.token_urlsafe()
        if "offline_access" in (scope or "").split():
            token["refresh_token"] = secrets.token_urlsafe()
            self.refresh_tokens[token["refresh_token"]] = RefreshToken(scope=scope, nonce=None)
        if "refresh_token" in asked and not self.refreshes_id_tokens:
            del token["id_token"]
        token |= self.beside_tokens
        self.issued.append(SimpleNamespace(token=token["access_token"], asked=asked))

    def create_oauth2_request(self, request):
        return request

    def handle_response(self, status, body, headers):
        headers = {name: value for name, value in headers if name != "Content-Type"}
        return web.json_response(body, status=status, headers=headers)

    def send_signal(self, *_, **__):
        pass

    def application(self):
        async def handle(request):
            return await self._handle(request)

        app = web.Application()
        app.router.add_route("*", "/realm/{place:.*}", handle)
        return app

    async def _handle(self, http):
        self.hits[place := http.match_info["place"]] += 1
        request = Request(http, await http.post())
        match place:
            case ".well-known/openid-configuration":
                return web.json_response(self._metadata())
            case "keys":
                keys = [self._jwk("encrypting") | {"use": "enc", "alg": "RSA-OAEP"}, {"kty": "unheard-of"}]
                return web.json_response({"keys": keys + [self._jwk(name) for name in self.key_names]})
            case "register":
                name = secrets.token_hex(4)
                self.clients[name] = Client(client_id=name, client_secret=None)
                registered = {"client_id": name, "token_endpoint_auth_method": "none"}
                return web.json_response(await http.json() | registered, status=201)
            case "authorize":
                grant = self.get_consent_grant(request, self.user)
                return self.create_authorization_response(request, self.user, grant)
            case "token":
                return self.create_token_response(request)
            case "userinfo" if self.userinfo is not None:
                return web.json_response(self.userinfo)
            case "introspect":
                self.authenticate_client(request, AUTH_METHODS[1:])
                return web.json_response(self.opaque.get(request.form["token"], {"active": False}))
        raise web.HTTPNotFound

    def _metadata(self):
        endpoints = {"authorization": "authorize", "token": "token", "registration": "register"}
        endpoints["userinfo"] = "userinfo"
        return {
            "issuer": self.url,
            "jwks_uri": f"{self.url}/keys",
            "introspection_endpoint": f"{self.url}/introspect",
            **{f"{name}_endpoint": f"{self.url}/{place}" for name, place in endpoints.items()},
            "scopes_supported": ["openid", "offline_access"],
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": AUTH_METHODS,
        }

    def _jwk(self, name):
        return jwt.algorithms.RSAAlgorithm.to_jwk(rsa_key(name).public_key(), as_dict=True) | {"kid": name}
