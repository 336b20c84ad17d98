"""Steps that the tests of connections share."""

import re
from html import unescape

from tests.support.harness import ALICE
from tests.support.processes import unruly
from tests.support.wire import outcome_of, text_of

TOKEN_OF = {"ada": "token-of-ada", "fern": "token-of-fern", "bot": "token-of-bot"}
LOOPBACK = {"allow_networks": ["127.0.0.0/8"]}


def by_oauth(server, by="user", **oauth):
    return {"url": server.url, "connect": {"by": by, "oauth": LOOPBACK | oauth}}


def by_token(server, by="user", **token):
    return {"url": server.url, "connect": {"by": by, "token": token}}


def child(**more):
    return unruly(connect={"token": {"env": "TICKETS", "help": "Make one under Settings"}}, **more)


def banner_of(page):
    found = re.search(r'(?:id="notice".*?<span>|role="alert">)(.*?)<', page.text, re.DOTALL)
    return unescape(found[1]) if found else ""


async def sign_in_there(person, authorizer, account, upstream="up", **form):
    """Presses Connect, and follows the browser there and back. Returns what the page then says."""
    authorizer.account = account
    return banner_of(await person.post(f"/connect/{upstream}/authorize", **form))


async def paste(gateway, token, pasted, upstream="up", **more):
    status, body = await gateway.rest(
        "PUT", f"/v1/connections/{upstream}", token, json={"token": pasted, **more}
    )
    assert status == 200, body
    return body


async def status_of(gateway, token=ALICE, upstream="up"):
    return next(
        each["status"]
        for each in (await gateway.get("/v1/connections", token))["items"]
        if each["id"] == upstream
    )


async def whoami(client, tool="up__whoami"):
    """The account that the server saw, or else the outcome code."""
    result = await client.call(tool)
    return outcome_of(result) if result.get("isError") else text_of(result)
