import io
import itertools
import json

import msgspec
import pytest

from gateway.store import backup
from gateway.store.backup import BadBackup, export_store, import_store, require_whole
from gateway.store.contract import DERIVED, Append, Put, Schedule, StoreError
from gateway.store.engines import open_store
from tests.support.cli import cli
from tests.support.wire import ASKABLE, text_of

pytestmark = pytest.mark.every_store


def quiet(count):
    pass


@pytest.fixture
async def stores(tmp_path, clock, empty_store):
    urls = [
        empty_store("sqlite"),
        empty_store("redis"),
        f"sqlite:///{tmp_path}/b.db",
        empty_store("postgresql"),
    ]
    opened = [await open_store(url, clock) for url in urls]
    await opened[0].commit(
        [
            Put("t", "k é", bytes(range(256)), indexes={"i:1": "r", "other": ""}),
            Put("t", "brief", b"", expires=clock.now() + 1000.123456),
            Put("t", "gone", b"", expires=clock.now() - 1),
            Schedule("q", "job", 1234.5),
            *(Append(f"log{n % 2}", 100.25 + n, b"%d" % n, (f"tag{n % 3}",)) for n in range(1200)),
        ]
    )
    await opened[0].increment("for ever", 2**40)
    await opened[0].increment("brief", expires=clock.now() + 500)
    yield opened
    for store in opened:
        await store.close()


async def exported(store):
    await export_store(store, file := io.BytesIO(), quiet)
    return file


async def contents(store):
    return sorted([msgspec.json.encode(write, order="sorted") async for write in store.dump()])


@pytest.mark.parametrize("way", [(0, 1, 3, 2), (0, 3, 1, 2)])
async def test_nothing_is_lost_from_any_engine_to_any_other(stores, way):
    for source, target in itertools.pairwise(stores[number] for number in way):
        assert await import_store(target, await exported(source), quiet) == 1205
        assert await contents(target) == await contents(source)
    for store in stores:
        (last,) = await store.read("log1", limit=1, tag="tag2", descending=True)
        await store.commit([Append("log1", 5000, b"new")])
        assert (
            last.value,
            [entry.value for entry in await store.read("log1", limit=9, after=last.position)],
        ) == (b"1199", [b"new"])
        assert (await store.count("t", "i:1"), await store.increment("for ever")) == (1, 2**40 + 1)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda lines: lines[:-1], "cut short"),
        (lambda lines: lines[:5] + lines[6:], "should hold 1205"),
        (lambda lines: [*lines[:5], b"oops\n", *lines[5:]], "line 6"),
        (lambda lines: lines[1:], "line 1"),
        (lambda lines: lines * 2, "out of place"),
        (lambda lines: [lines[0].replace(b"}", b"99}"), *lines[1:]], r"format \d+99"),
    ],
)
async def test_a_damaged_file_writes_nothing(stores, damage, reason):
    lines = (await exported(stores[0])).getvalue().splitlines(keepends=True)
    with pytest.raises(BadBackup, match=reason):
        await import_store(stores[2], io.BytesIO(b"".join(damage(lines))), quiet)
    assert await contents(stores[2]) == []


async def test_a_file_that_passed_through_windows_imports_the_same(stores):
    data = b"\xef\xbb\xbf" + (await exported(stores[0])).getvalue().replace(b"\n", b"\r\n") + b"\r\n"
    await import_store(stores[2], io.BytesIO(data), quiet)
    assert await contents(stores[2]) == await contents(stores[0])


@pytest.mark.parametrize("target", [1, 2])
async def test_an_import_that_was_cut_short_blocks_serving_and_can_be_run_again(stores, target):
    def dies(count):
        if count > 2 * backup.GROUP_WRITES:
            raise KeyError

    file = await exported(stores[0])
    with pytest.raises(KeyError):
        await import_store(stores[target], file, dies)
    with pytest.raises(StoreError, match="cut short"):
        await require_whole(stores[target])
    await import_store(stores[target], file, quiet)
    assert await contents(stores[target]) == await contents(stores[0])
    with pytest.raises(StoreError, match="already holds data"):
        await import_store(stores[target], file, quiet)


@pytest.mark.parametrize("store_url", ["sqlite:///old.db"])
@pytest.mark.parametrize("engine", ["redis", "postgresql"])
async def test_the_commands_move_a_gateway(serve, sdk_server, empty_store, engine, tmp_path, store_url):
    async def command(*words, store):
        (tmp_path / "move.yaml").write_text(json.dumps({"store": store, "upstreams": {}}))
        return await cli("store", *words, "-c", "move.yaml", cwd=tmp_path)

    target = empty_store(engine)
    old = await serve(upstreams := {"up": sdk_server("modern")})
    key = (await old.mint(principal="carol"))["key"]
    session = await old.connect("legacy", key)
    asked = await old.wire("modern", key, capabilities=ASKABLE).call("up__ask_name")
    events = await old.events()
    await old.stop()

    assert (await command("export", "all.jsonl", store=store_url)).status == 0
    assert (tmp_path / "all.jsonl").stat().st_mode & 0o077 == 0
    assert (await command("export", "all.jsonl", store=store_url)).err == "error: all.jsonl: File exists\n"
    assert "name a file" in (await command("export", "-", store=store_url)).err
    assert (await command("import", "all.jsonl", store=target)).out.startswith("Imported")

    new = await serve(upstreams, store=target)
    assert await new.events() == events
    session.url = new.url + "/mcp"
    assert await session.result("ping") == {}
    answers = {"user_name": {"action": "accept", "content": {"name": "Ada"}}}
    retry = {
        "name": "up__ask_name",
        "arguments": {},
        "inputResponses": answers,
        "requestState": asked["requestState"],
    }
    assert (
        text_of(await new.wire("modern", key, capabilities=ASKABLE).result("tools/call", **retry))
        == "Hello, Ada!"
    )


async def test_what_can_be_rebuilt_is_left_out(stores):
    await stores[0].commit([Put(f"{DERIVED}index", "k", b"")])
    assert await import_store(stores[2], await exported(stores[0]), quiet) == 1205
