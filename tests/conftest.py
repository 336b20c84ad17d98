import asyncio
import json
import os
from contextlib import AsyncExitStack, ExitStack
from functools import cache

import aiohttp
import pytest
import structlog
import uvloop
from hypothesis import settings

from gateway.base.redaction import Redactor
from gateway.server.reload import Reloader, merged
from gateway.server.serving import bind, serving
from gateway.settings.loader import load_settings
from gateway.store.redis import RedisStore
from gateway.store.sqlite import SqliteStore
from tests.servers.identity_provider import IdentityProvider
from tests.servers.puppet import Puppet
from tests.support.clock import MovableClock
from tests.support.harness import TOKENS, Harness, RoundRobin, policy_with
from tests.support.processes import GatewayProcess, RedisServer, sdk_http, sdk_stdio

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


def pytest_collection_modifyitems(items):
    """An SDK server takes seconds to start, so its stdio variants run on one store, and the rest on both."""

    def is_spare(item):
        return item.path.parent.name == "translation" and "stdio" in item.name and "redis" in item.name

    items[:] = [item for item in items if not is_spare(item)]


@pytest.fixture(autouse=True)
def patience_for_processes(monkeypatch):
    """On a busy machine, a child can take longer to start than the gateway would wait for it."""
    monkeypatch.setattr("gateway.upstream.health.PROCESS_GRACE_SECONDS", 60)
    monkeypatch.setattr("gateway.upstream.lists.cache.PROCESS_WAIT_SECONDS", 60)


@pytest.fixture
def clock():
    return MovableClock()


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")).running() as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def store_url(request, tmp_path):
    """Every test that needs a store runs on both."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/gateway.db"
    server = request.getfixturevalue("shared_redis")
    server.command("FLUSHALL")
    return server.url


@pytest.fixture
def logs():
    """What the gateway logs. A test fails if that includes an unexpected exception."""
    with structlog.testing.capture_logs() as captured:
        yield captured
    for line in captured:
        if isinstance(line.get("exc_info"), BaseException):
            raise line["exc_info"]


@pytest.fixture
async def http():
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, read_bufsize=1 << 24) as session:
        yield session


@pytest.fixture
async def puppet():
    async with AsyncExitStack() as stack:

        async def start(*arguments, **options):
            started = await Puppet(*arguments, **options).start()
            stack.push_async_callback(started.stop)
            return started

        yield start


@pytest.fixture
async def provider(clock):
    started = await IdentityProvider(clock).start()
    yield started
    await started.stop()


@pytest.fixture
async def serve(tmp_path, clock, store_url, http, logs, puppet):
    """Starts a gateway in this process. An upstream is a Puppet, or its settings."""
    async with AsyncExitStack() as running:

        async def start(upstreams=None, rules=None, **config):
            if rules is not None:
                config["policy"] = policy_with(tmp_path, rules) | config.get("policy", {})
            upstreams = {
                n: {"url": u.url} if isinstance(u, Puppet) else u for n, u in (upstreams or {}).items()
            }
            config = {"store": store_url, "auth": {"tokens": TOKENS}, "upstreams": upstreams, **config}
            config.setdefault("memory", {"enabled": False})
            config["server"] = {"port": 0, "drain": "200ms", **config.get("server", {})}
            (tmp_path / "gateway.yaml").write_text(json.dumps(config))
            loaded = load_settings(tmp_path / "gateway.yaml", os.environ)
            stack = await running.enter_async_context(AsyncExitStack())
            server = await stack.enter_async_context(serving(loaded, clock, bind(loaded.server)))
            gateway = Harness(http, f"http://127.0.0.1:{server.port}")
            gateway.stop, gateway.first_keys, gateway.port = stack.aclose, server.first_keys, server.port
            gateway.file, gateway.routes = tmp_path / "gateway.yaml", server.gateway.routes
            gateway.config, gateway.reloader = (
                config,
                Reloader(gateway.file, loaded, server.gateway, Redactor(), clock),
            )

            async def reconfigure(rules=None, **sections):
                """A reload, without the wait for the file to be noticed."""
                if rules is not None:
                    policy_with(tmp_path, rules)
                gateway.file.write_text(json.dumps(config | sections))
                read = load_settings(gateway.file, os.environ)
                await server.gateway.reload(merged(server.gateway.settings, read, gateway.file))

            gateway.reconfigure = reconfigure
            return gateway

        yield start


@pytest.fixture(scope="session")
def sdk_server():
    """The settings of an upstream on the official SDK. Those on HTTP are shared between tests."""
    with ExitStack() as stack:

        @cache
        def settings_of(era, transport="http"):
            return sdk_stdio(era) if transport == "stdio" else stack.enter_context(sdk_http(era, transport))

        yield settings_of


@pytest.fixture
def store_class(store_url):
    return SqliteStore if store_url.startswith("sqlite") else RedisStore


@pytest.fixture
def replicas(tmp_path, http, store_url):
    with ExitStack() as stack:

        async def start(upstreams, count=2, rules=None, **config):
            """Real gateway processes, with each request going to the next."""
            if rules is not None:
                config["policy"] = policy_with(tmp_path, rules)
            config = {"store": store_url, "auth": {"tokens": TOKENS}, "upstreams": upstreams, **config}
            config.setdefault("memory", {"enabled": False})
            config["server"] = {"drain": "2s", **config.get("server", {})}
            processes = [GatewayProcess(tmp_path, config) for _ in range(count)]
            for process in processes:
                await asyncio.to_thread(stack.enter_context, process.running())
                stack.callback(lambda process=process: print(process.log))
            cluster = Harness(RoundRobin(http, [process.port for process in processes]), processes[0].url)
            cluster.processes, cluster.nodes = (
                processes,
                [Harness(http, process.url) for process in processes],
            )
            cluster.restart = lambda process: asyncio.to_thread(stack.enter_context, process.running())
            return cluster

        yield start
