"""The destination guard, as a pure function and on loopback."""

from ipaddress import ip_network

import pytest

from gateway.outbound.addresses import check_url, is_public

NOT_PUBLIC = """
    0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 169.254.1.1 172.16.0.1 192.0.0.8 192.168.1.1
    198.18.0.1 224.0.0.1 240.0.0.1
    255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1
    64:ff9b:1::1 2001::1 2001:db8::1 2002:a00:1::1
    2002:e000:1:: fc00::1 fe80::1%eth0 fec0::1 ff0e::1
"""
PUBLIC = "93.184.216.34 2606:2800:220:1::1 ::ffff:93.184.216.34 64:ff9b::5db8:d822 2002:5db8:d822::1"
NAMES = {
    "public.test": ["93.184.216.34"],
    "inner.test": ["10.1.2.3"],
    "mixed.test": ["93.184.216.34", "192.168.0.1"],
}


def test_which_addresses_are_public():
    assert [text for text in (NOT_PUBLIC + PUBLIC).split() if is_public(text)] == PUBLIC.split()


@pytest.mark.parametrize(
    ("url", "allowed", "passes"),
    [
        ("https://public.test/hook", [], True),
        ("http://public.test/hook", [], False),
        ("http://public.test/hook", ["10.0.0.0/8"], False),
        ("https://inner.test/", [], False),
        ("http://inner.test/", ["10.0.0.0/8"], True),
        ("https://mixed.test/", ["10.0.0.0/8"], False),
        ("https://unknown.test/", [], False),
        ("https://user:word@public.test/", [], False),
        ("https://public.test:99999/", [], False),
        ("https://public.test/a\r\nb", [], False),
        ("ftp://public.test/", [], False),
        ("", [], False),
    ],
)
async def test_which_urls_can_be_registered(url, allowed, passes):
    async def resolve(host):
        if host not in NAMES:
            raise OSError
        return NAMES[host]

    try:
        await check_url(url, [ip_network(text) for text in allowed], resolve)
    except ValueError:
        assert not passes
    else:
        assert passes


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_the_address_is_checked_again_on_connecting(serve_with_webhooks, receiver, host):
    receiver.url = f"http://{host}:{receiver.port}/"
    await (await serve_with_webhooks(webhooks={"allow_networks": ["127.0.0.0/8", "::1/128"]})).register(
        actions=["deploy"]
    )
    strict = await serve_with_webhooks(webhooks={"allow_networks": []})
    for url in (receiver.url, receiver.url.replace("http:", "https:")):
        assert (await strict.rest("POST", "/v1/handlers", json={"url": url, "actions": ["b"]}))[0] == 400
    trigger = await strict.reaches(await strict.propose(), failures=1)
    assert "allow_networks" in trigger["attempts"][0]["error"] and not receiver.got
