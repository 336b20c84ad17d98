"""The address rule, when a proxy makes the connection."""

import socket
import ssl

import pytest
import trustme
from aiohttp import web

from gateway.base.redaction import Redactor
from gateway.outbound.proxies import Proxies
from gateway.settings.webhooks import DeclaredHandler, Webhooks
from gateway.webhooks.sender import Sender

NAMES = {"inner.test": ["10.1.2.3"], "mixed.test": ["93.184.216.34", "10.1.2.3"], "own.test": ["10.9.9.9"]}


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_delivery_goes_through_it_only_to_an_allowed_address(
    serve_with_webhooks, receiver, proxy, tmp_path, scheme
):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    await receiver.stop()
    await receiver.start(ssl_context=tls if scheme == "https" else None)
    receiver.url = receiver.url.replace("http", scheme)
    gateway = await serve_with_webhooks(webhooks={"ca": "ca.pem"}, proxy=proxy.url)
    await gateway.register(actions=["deploy"])
    await gateway.reaches(await gateway.propose(), status="delivered")
    expected = [f"CONNECT 127.0.0.1:{receiver.port}" if scheme == "https" else f"POST {receiver.url}"]
    assert proxy.requests == expected and "Proxy-Authorization" not in receiver.got[0].headers
    await gateway.stop()
    strict = await serve_with_webhooks(webhooks={"allow_networks": []}, proxy=proxy.url)
    trigger = await strict.reaches(await strict.propose(), failures=1)
    assert "allow_networks" in trigger["attempts"][0]["error"] and proxy.requests == expected


@pytest.mark.parametrize(
    ("url", "asked_for"),
    [
        ("https://inner.test/", None),
        ("https://mixed.test/", None),
        ("https://unknown.test/", None),
        ("https://declared.test/", "declared.test:443"),
        ("http://declared.test/", None),
        ("http://own.test/a%2Fb", "http://10.9.9.9/a%2Fb"),
    ],
)
async def test_what_the_proxy_is_asked_for(aiohttp_raw_server, clock, url, asked_for):
    """This proxy only takes notes, and the names resolve only here."""
    asked = []

    async def refuse(request):
        asked.append(request.url.raw_authority if request.method == "CONNECT" else str(request.url))
        return web.Response(status=403)

    async def resolve(host):
        if host not in NAMES:
            raise socket.gaierror
        return NAMES[host]

    declared = [
        DeclaredHandler(url=f"{scheme}://declared.test/", format="slack", events=("trigger.dead",))
        for scheme in ("http", "https")
    ]
    settings = Webhooks(allow_networks=("10.9.0.0/16",), handlers=tuple(declared))
    proxies = Proxies.of(
        "env",
        dict.fromkeys(("http_proxy", "https_proxy"), f"127.0.0.1:{(await aiohttp_raw_server(refuse)).port}"),
    )
    sender = Sender(settings, proxies, resolve, Redactor(), clock)
    attempt = await sender.send(url, {}, b"{}")
    await sender.close()
    assert asked == ([asked_for] if asked_for else []) and not attempt.succeeded
