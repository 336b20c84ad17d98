"""An OAuth client that hides nothing, and a person who answers it in the console."""

import base64
import hashlib
import re
import secrets
from types import SimpleNamespace

from yarl import URL

from tests.support.harness import TOKENS

OAUTH = {"tokens": TOKENS, "oauth": {"enabled": True}, "personal_keys": {"enabled": True}}
CALLBACK = "http://127.0.0.1:4000/callback"
DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"


def challenge_of(verifier):
    return base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")


def stated(values):
    return {name: value for name, value in values.items() if value is not None}


async def answer_of(request):
    async with request as response:
        is_json = response.content_type == "application/json"
        return SimpleNamespace(
            status=response.status,
            headers=response.headers,
            text=await response.text(),
            json=await response.json() if is_json else None,
            url=response.url,
            location=URL(response.headers.get("Location", ""), encoded=True),
        )


async def press(visitor, url, button="allow"):
    """Opens a consent page, and answers it."""
    page = await answer_of(visitor.http.get(url))
    assert page.status == 200 and 'value="allow"' in page.text, page.text
    form = {"token": re.search(r'name="token" value="(\w+)"', page.text)[1], "do": button}
    return await answer_of(visitor.http.post(page.url, data=form, allow_redirects=False))


class OAuthClient:
    def __init__(self, gateway, client_id=None, redirect_uri=CALLBACK):
        self.http, self.base = gateway.http, f"http://localhost:{gateway.port}"
        self.id, self.redirect_uri, self.verifier = client_id, redirect_uri, secrets.token_urlsafe(48)

    async def try_to_register(self, **metadata):
        usual = {"client_name": "Test Client", "redirect_uris": [self.redirect_uri]}
        body = stated(usual | {"token_endpoint_auth_method": "none"} | metadata)
        return await answer_of(self.http.post(f"{self.base}/oauth/register", json=body))

    async def register(self, **metadata):
        answer = await self.try_to_register(**metadata)
        assert answer.status == 201, answer.text
        self.id, self.secret = answer.json["client_id"], answer.json.get("client_secret")
        return self

    def url(self, **changes):
        query = {
            "response_type": "code",
            "client_id": self.id,
            "redirect_uri": self.redirect_uri,
            "state": "a state & more",
            "code_challenge": challenge_of(self.verifier),
            "code_challenge_method": "S256",
            "resource": f"{self.base}/mcp",
        }
        return URL(f"{self.base}/oauth/authorize").with_query(stated(query | changes))

    async def ask(self, **changes):
        """The authorization endpoint's own answer."""
        return await answer_of(self.http.get(self.url(**changes), allow_redirects=False))

    async def code(self, visitor, **changes):
        return (await press(visitor, self.url(**changes))).location.query["code"]

    async def post(self, endpoint, headers=None, **form):
        data = stated({"client_id": self.id} | form)
        return await answer_of(self.http.post(f"{self.base}/oauth/{endpoint}", data=data, headers=headers))

    async def redeem(self, code, **changes):
        form = {"code": code, "redirect_uri": self.redirect_uri, "code_verifier": self.verifier}
        return await self.post("token", **{"grant_type": "authorization_code"} | form | changes)

    async def sign_in(self, visitor, **changes):
        return self.keep(await self.redeem(await self.code(visitor, **changes)))

    async def try_to_refresh(self, token=None, **changes):
        form = {"grant_type": "refresh_token", "refresh_token": token or self.refresh_token}
        return await self.post("token", **form | changes)

    async def refresh(self):
        return self.keep(await self.try_to_refresh())

    def keep(self, answer):
        assert answer.status == 200, answer.text
        self.token, self.refresh_token = answer.json["access_token"], answer.json["refresh_token"]
        return self


async def signed_in_client(gateway, visitor, **changes):
    return await (await OAuthClient(gateway).register()).sign_in(visitor, **changes)


async def signed_in_command_line(gateway, visitor):
    client = OAuthClient(gateway, "mcp-gateway-cli")
    started = (await client.post("device")).json
    answer = await press(visitor, started["verification_uri_complete"])
    assert answer.status == 200, answer.status
    return client.keep(
        await client.post("token", grant_type=DEVICE_GRANT, device_code=started["device_code"])
    )


async def status_with(gateway, token, path="/v1/whoami"):
    return (await gateway.rest("GET", path, token))[0]


async def personal_key(gateway, token, name="laptop", **more):
    status, body = await gateway.rest("POST", "/v1/me/keys", token, json={"name": name, **more})
    assert status == 201, body
    return body


async def audit(gateway, **query):
    """Oldest first."""
    return (await gateway.get("/v1/audit", **query))["items"][::-1]
