import json
import ssl

import pytest
import trustme
from yarl import URL

from gateway.outbound.proxies import Proxies
from gateway.outbound.urls import as_written
from gateway.settings.document import ConfigError
from tests.servers.identity_provider import CLIENT
from tests.servers.puppet import Puppet
from tests.support.cli import cli_process
from tests.support.ports import free_port
from tests.support.wire import ERAS, text_of

ENVIRONMENT = {
    "HTTPS_PROXY": "secure.test:3128",
    "HTTP_PROXY": "http://upper.test",
    "http_proxy": "http://plain.test",
    "NO_PROXY": "Inner.test, .svc,*.corp.test,10.0.0.0/8,one.test:8443,::2",
}


@pytest.mark.parametrize(
    ("setting", "url", "through"),
    [
        ("none", "https://a.test", None),
        ("ENV", "https://a.test", "secure.test"),
        ("env", "http://a.test", "plain.test"),
        ("env", "http://localhost:1", None),
        ("env", "https://[::1]", None),
        ("env", "https://a.inner.test.", None),
        ("env", "https://spinner.test", "secure.test"),
        ("env", "http://a.b.svc", None),
        ("env", "https://a.corp.test", None),
        ("env", "https://10.1.2.3", None),
        ("env", "https://[::2]", None),
        ("env", "https://one.test:8443", None),
        ("env", "https://one.test", "secure.test"),
        ("http://own.test", "https://inner.test", "own.test"),
        ("http://own.test", "http://127.0.0.1", None),
        ("http://127.0.0.1:3128", "http://127.0.0.1", "127.0.0.1"),
    ],
)
def test_which_proxy_a_url_goes_through(setting, url, through):
    proxy = Proxies.of(setting, ENVIRONMENT).for_url(URL(url))
    assert (proxy and proxy.host) == through


def test_an_upstreams_own_proxy_holds_for_any_address():
    assert Proxies.of("http://own.test", ENVIRONMENT, overriding=True).for_url(URL("http://localhost"))


def test_an_unusable_variable_is_named_without_its_value():
    with pytest.raises(ConfigError, match="in HTTPS_PROXY, expected") as refusal:
        Proxies.of("env", {"HTTPS_PROXY": "socks5://me:hunter2@a.test"})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "sent"),
    [
        ("https://a.test/x%3Ay%2f?s=a%2Fb&t=%7e+1#part", "https://a.test/x%3Ay%2f?s=a%2Fb&t=%7e+1"),
        ("HTTPS://Bücher.test/ä/a b?q=é", "https://xn--bcher-kva.test/%C3%A4/a%20b?q=%C3%A9"),
        ("http://[::1]:8/a/../b", "http://[::1]:8/b"),
    ],
)
def test_a_url_is_sent_as_written(text, sent):
    assert str(as_written(text)) == sent


@pytest.fixture
def secure(aiohttp_server, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    async def start(era):
        up = await Puppet(aiohttp_server, era).start(ssl_context=tls)
        return up, {"url": up.url.replace("http", "https"), "tls": {"ca": "ca.pem"}}

    return start


@pytest.mark.parametrize("era", ERAS)
async def test_upstreams_are_reached_through_it_and_never_see_its_password(serve, puppet, secure, proxy, era):
    (tunnelled, settings), plain, direct = await secure(era), await puppet(era), await puppet(era)
    upstreams = {
        "tunnelled": settings,
        "plain": {"url": plain.url + "%3A?a=%2F"},
        "direct": {"url": direct.url, "proxy": "none"},
    }
    client = (await serve(upstreams, proxy=proxy.url)).wire("modern")
    for name in [*upstreams] * 5:
        assert text_of(await client.call(f"{name}__echo")) == "{}"
    assert {f"CONNECT 127.0.0.1:{tunnelled.port}", f"POST {plain.url}%3A?a=%2F"} <= set(proxy.requests)
    assert not any(f":{direct.port}" in line for line in proxy.requests)
    assert not any("Proxy-Authorization" in turn.headers for turn in tunnelled.turns + plain.turns)


async def test_the_environments_proxy_is_followed_only_if_asked(serve, puppet, proxy, monkeypatch):
    """127.1 is loopback to the resolver, and any other name to the gateway."""
    for name, value in {"http_proxy": proxy.url, "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
    far, near, unasked = [await puppet("modern") for _ in range(3)]
    upstreams = {
        "far": {"url": f"http://127.1:{far.port}/mcp", "proxy": "env"},
        "near": {"url": near.url, "proxy": "env"},
        "unasked": {"url": f"http://127.1:{unasked.port}/mcp"},
    }
    client = (await serve(upstreams)).wire("modern")
    for name in ("far", "near"):
        assert text_of(await client.call(f"{name}__echo")) == "{}"
    assert set(proxy.requests) == {f"POST {upstreams['far']['url']}"}


async def test_identity_providers_and_token_endpoints_are_too(serve, puppet, provider, proxy):
    oauth = {"token_url": f"{provider.url}/token", **CLIENT}
    upstreams = {"up": {"url": (await puppet("modern")).url, "oauth": oauth}}
    gateway = await serve(upstreams, proxy=proxy.url, auth={"jwt": [provider.settings()]})
    assert text_of(await gateway.wire("modern", provider.jwt()).call("up__echo")) == "{}"
    assert {f"GET {provider.url}/keys", f"POST {provider.url}/token"} <= set(proxy.requests)


async def test_a_failing_proxy_is_named_and_not_gone_around(serve, secure, proxy, logs):
    up, settings = await secure("modern")
    proxies = {"refused": proxy.url.replace("pass", "wrong"), "absent": f"http://127.0.0.1:{free_port()}"}
    gateway = await serve({name: settings | {"proxy": url} for name, url in proxies.items()})
    refused, absent = [text_of(await gateway.wire("modern").call(f"{name}__echo")) for name in proxies]
    assert "the proxy refused the gateway's credentials" in refused and "operator" in refused
    assert "the proxy cannot be reached" in absent and "try again shortly" in absent
    assert not up.turns and "wrong" not in refused + str(logs)


async def test_its_refusal_of_a_plain_request_is_not_put_down_to_the_server_alone(serve, puppet, proxy):
    up = await puppet("modern")
    gateway = await serve({"up": up}, proxy=proxy.url.replace("pass", "wrong"))
    assert "proxy" in (await gateway.upstream("up"))["last_error"] and not up.turns


async def test_a_variable_that_is_not_followed_is_warned_about(serve, logs, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{free_port()}")
    gateway = await serve({})
    assert [line for line in logs if "`proxy: env`" in line.get("reason", "")]
    assert (
        "warning: proxy: the environment has HTTPS_PROXY"
        in (await cli_process("check", "-c", gateway.file)).out
    )
    gateway.file.write_text(json.dumps(gateway.config | {"proxy": "env"}))
    assert "proxy" not in (await cli_process("check", "-c", gateway.file)).out.replace(str(gateway.file), "")
