import asyncio
import gc
import inspect
import json
import os
import shutil
from contextlib import AsyncExitStack, ExitStack
from functools import cache

import aiohttp
import pytest
import structlog
import uvloop
from hypothesis import settings
from playwright.async_api import async_playwright

from gateway.base.redaction import Redactor
from gateway.cli import YOUNG_OBJECTS
from gateway.server.reload import Reloader, merged
from gateway.server.serving import bind, serving
from gateway.settings.loader import load_settings
from gateway.store.postgres.store import PostgresStore
from gateway.store.redis.store import RedisStore
from gateway.store.sqlite.store import SqliteStore
from tests.servers.identity_provider import IdentityProvider
from tests.servers.puppet import Puppet
from tests.servers.receiver import Receiver
from tests.support.clock import MovableClock
from tests.support.harness import TOKENS, Harness, RoundRobin, policy_with
from tests.support.postgres import PostgresServer, own_folder
from tests.support.processes import GatewayProcess, Proxy, RedisServer, missing, sdk_http, sdk_stdio
from tests.support.stores import ENGINES
from tests.support.visitor import Visitor
from tests.support.waiting import PATIENCE, eventually, with_deadline
from tests.support.webhooks import LOOPBACK, equip

MAX_WORKERS = 12  # each starts servers of its own

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every test on every store, and the slow ones too")


def pytest_generate_tests(metafunc):
    """On SQLite, and on the other engines too if it is marked `every_store`."""
    marks = list(metafunc.definition.iter_markers())
    chosen = any(mark.name == "parametrize" and "store_url" in mark.args[0] for mark in marks)
    if "store_url" in metafunc.fixturenames and not chosen:
        everywhere = metafunc.config.getoption("full") or any(m.name == "every_store" for m in marks)
        metafunc.parametrize("store_url", ENGINES if everywhere else ENGINES[:1], indirect=True)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    """Or each full collection would trace every module that the tests import, and stall the event loop."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """A test that hangs fails at the line where it waits. pytest-timeout would only end its worker."""
    if inspect.iscoroutinefunction(item.obj):
        item.obj = with_deadline(item.obj)


def pytest_xdist_auto_num_workers():
    """Two for each core, since a test spends half of its time waiting for another process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(2 * cores, MAX_WORKERS)


@pytest.fixture(autouse=True)
def patience_for_upstreams(monkeypatch):
    """On a busy machine, an upstream can take longer to answer than the gateway would wait for it."""
    monkeypatch.setattr("gateway.upstream.health.PROCESS_GRACE_SECONDS", 60)
    monkeypatch.setattr("gateway.upstream.lists.cache.PROCESS_WAIT_SECONDS", 60)
    monkeypatch.setattr("gateway.upstream.health.HTTP_GRACE_SECONDS", 15)
    monkeypatch.setattr("gateway.upstream.lists.cache.HTTP_WAIT_SECONDS", 15)
    monkeypatch.setattr("gateway.upstream.transports.dialer.HTTP_HANDSHAKE_SECONDS", 25)


@pytest.fixture(autouse=True)
def no_developer_settings(monkeypatch, tmp_path):
    """A test must never find a developer's own login, key, gateway, trace collector or proxy."""
    for name in list(os.environ):
        if name.startswith(("MCP_GATEWAY_", "OTEL_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user-config"))


@pytest.fixture(autouse=True)
def no_crashed_handlers(caplog):
    """aiohttp answers 500 for a handler that raises, and a test that expects a failure would not notice."""
    yield
    for record in caplog.get_records("call"):
        error = record.exc_info[1] if record.name == "aiohttp.server" and record.exc_info else None
        if error and not isinstance(error, OSError):  # which a client causes by hanging up
            raise error


@pytest.fixture
def clock():
    return MovableClock()


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")).running() as server:
        yield server


@pytest.fixture(scope="session")
def shared_postgres():
    with own_folder() as folder, PostgresServer(folder).running() as server:
        yield server


@pytest.fixture
def postgres_folder():
    with ExitStack() as stack:
        yield lambda: stack.enter_context(own_folder())


@pytest.fixture
def empty_store(request, tmp_path, monkeypatch):
    """Gives the URL of one, on that engine."""
    waits = ["redis.client.WAIT", "redis.bus.WAIT", "postgres.pool.WAIT", "postgres.bus.WAIT"]
    for name in (
        *waits,
        "postgres.connecting.CONNECT",
        "postgres.connecting.LOCK",
    ):  # a busy machine can stall for longer than that
        monkeypatch.setattr(f"gateway.store.{name}_SECONDS", PATIENCE)

    def url_on(engine):
        if engine == "sqlite":
            return f"sqlite:///{tmp_path}/gateway.db"
        if engine == "redis":
            (server := request.getfixturevalue("shared_redis")).command("FLUSHALL")
        else:
            (server := request.getfixturevalue("shared_postgres")).empty()
        return server.url

    return url_on


@pytest.fixture
def store_url(request, empty_store):
    return empty_store(request.param)


@pytest.fixture
def logs():
    """What the gateway logs. A test fails if that includes an unexpected exception."""
    with structlog.testing.capture_logs() as captured:
        yield captured
    print(*(str(line)[:500] for line in captured[-30:]), sep="\n")  # pytest shows it if the test has failed
    for line in captured:
        if isinstance(line.get("exc_info"), BaseException):
            raise line["exc_info"]


@pytest.fixture
async def http():
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, read_bufsize=1 << 24) as session:
        yield session


@pytest.fixture
def puppet(aiohttp_server):
    return lambda *arguments, **options: Puppet(aiohttp_server, *arguments, **options).start()


@pytest.fixture
async def receiver(aiohttp_server, clock):
    return await Receiver(aiohttp_server, clock).start()


@pytest.fixture
def proxy(tmp_path):
    with Proxy(tmp_path).running() as running:
        yield running


@pytest.fixture
async def provider(aiohttp_server, clock):
    return await IdentityProvider(aiohttp_server, clock).start()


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
            server = await stack.enter_async_context(serving(loaded, clock, Redactor(), bind(loaded.server)))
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


@pytest.fixture
def serve_with_webhooks(serve, receiver):
    async def start(upstreams=None, rules=None, webhooks=None, **config):
        config = {"webhooks": LOOPBACK | (webhooks or {}), "approvals": {"hold": "1ms"}, **config}
        return equip(await serve(upstreams, rules, **config), receiver)

    return start


@pytest.fixture(scope="session")
def sdk_server():
    """The settings of an upstream on the official SDK. Those on HTTP are shared between tests."""
    with ExitStack() as stack:

        @cache
        def settings_of(era, transport="http"):
            return sdk_stdio(era) if transport == "stdio" else stack.enter_context(sdk_http(era, transport))

        yield settings_of


@pytest.fixture(scope="session")
def model():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception:
        missing("The model Xenova/all-MiniLM-L6-v2")
    return "Xenova/all-MiniLM-L6-v2"


@pytest.fixture
def store_class(store_url):
    return {"sqlite": SqliteStore, "redis": RedisStore, "postgresql": PostgresStore}[
        store_url.partition(":")[0]
    ]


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
            # Or a stall of this process, which has the upstreams, could outlast a gateway's wait for them.
            probed = {name for name, upstream in upstreams.items() if "connect" not in upstream}
            await eventually(lambda: all(probed <= process.upstreams_heard_of for process in processes))
            cluster = Harness(RoundRobin(http, [process.port for process in processes]), processes[0].url)
            cluster.processes, cluster.nodes = (
                processes,
                [Harness(http, process.url) for process in processes],
            )
            cluster.restart = lambda process: asyncio.to_thread(stack.enter_context, process.running())
            return cluster

        yield start


@pytest.fixture
async def visit():
    sessions = []

    async def start(gateway, key=None):
        sessions.append(aiohttp.ClientSession())
        visitor = Visitor(sessions[-1], gateway)
        assert key is None or (await visitor.sign_in(key)).path == "/console"
        return visitor

    yield start
    for session in sessions:
        await session.close()


@pytest.fixture
async def page():
    """A page in Chromium, hours away from UTC. A script's error, or what the CSP blocks, fails the test."""
    program = shutil.which("chromium") or shutil.which("google-chrome") or missing("Chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        context = await browser.new_context(
            ignore_https_errors=True, timezone_id="Asia/Tehran", locale="en-GB"
        )
        faults = []
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on(
            "console", lambda line: "Content Security Policy" in line.text and faults.append(line.text)
        )
        context.on(
            "dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog)
        )
        yield await context.new_page()
        await browser.close()
    assert not faults
