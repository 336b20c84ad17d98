import pytest
import trustme

from gateway.store.contract import Put, StoreError
from gateway.store.engines import open_store
from tests.support.ports import free_port
from tests.support.processes import RedisServer

SAFE = ["--appendonly", "yes", "--appendfsync", "always"]


@pytest.mark.parametrize(
    ("options", "risks"),
    [
        (SAFE, []),
        (["--save", "60 1"], ["last snapshot"]),
        ([], ["loses everything"]),
        (["--appendonly", "yes"], ["appendfsync always"]),
        ([*SAFE, "--no-appendfsync-on-rewrite", "yes"], ["no-appendfsync-on-rewrite no"]),
        ([*SAFE, "--maxmemory-policy", "allkeys-lru"], ["may evict"]),
        ([*SAFE, "--rename-command", "CONFIG", ""], ["cannot read"]),
    ],
)
async def test_a_redis_that_can_lose_data_says_so(tmp_path, clock, options, risks):
    with RedisServer(tmp_path, *options).running() as server:
        store = await open_store(server.url, clock)
        found = await store.risks()
        await store.close()
    assert len(found) == len(risks) and all(risk in text for risk, text in zip(risks, found, strict=True))


async def test_a_newer_format_is_refused(tmp_path, clock):
    with RedisServer(tmp_path).running() as server:
        server.command("SET", "mcp-gateway:format", "99")
        with pytest.raises(StoreError, match="format 99"):
            await open_store(server.url, clock)


async def test_a_failure_to_connect_does_not_show_the_password(tmp_path, clock):
    with RedisServer(tmp_path, "--requirepass", "right").running() as server:
        for place in (
            f"127.0.0.1:{server.port}",
            f"127.0.0.1:{free_port()}",
            f"127.0.0.1:{server.port}?nonsense=1",
        ):
            with pytest.raises(StoreError) as error:
                await open_store(f"redis://:hunter2@{place}", clock)
            assert "hunter2" not in str(error.value)


async def test_a_full_redis_applies_none_of_a_commit(tmp_path, clock):
    with RedisServer(tmp_path).running() as server:
        store = await open_store(server.url, clock)
        await store.commit([Put("t", "k", b"old")])
        server.command("CONFIG", "SET", "maxmemory", "1")
        with pytest.raises(StoreError):
            await store.commit([Put("t", "k", b"new"), Put("t", "other", b"")])
        with pytest.raises(StoreError):
            await store.ping()
        assert ((await store.get("t", "k")).value, await store.get("t", "other")) == (b"old", None)
        await store.close()


async def test_tls_with_a_private_authority(tmp_path, clock):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "redis.pem"
    )
    options = ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
    with RedisServer(tmp_path, *options).running():
        with pytest.raises(StoreError, match="certificate"):
            await open_store(f"rediss://127.0.0.1:{port}", clock)
        store = await open_store(f"rediss://127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca.pem", clock)
        await store.subscribe("ch", lambda message: None)
        assert await store.publish("ch", b"")
        await store.close()


async def test_a_user_without_channel_rights_is_told_what_to_grant(tmp_path, clock, monkeypatch):
    monkeypatch.setattr("gateway.store.redis.bus.WAIT_SECONDS", 0.5)
    with RedisServer(tmp_path).running() as server:
        server.command("ACL", "SETUSER", "gw", "on", ">pw", "~mcp-gateway:*", "+@all", "resetchannels")
        store = await open_store(f"redis://gw:pw@127.0.0.1:{server.port}", clock)
        for attempt in (store.subscribe("ch", print), store.publish("ch", b"")):
            with pytest.raises(StoreError, match=r"add `&mcp-gateway:\* \+@pubsub` to its ACL"):
                await attempt
        server.command("ACL", "SETUSER", "gw", "&mcp-gateway:*", "+@pubsub")
        await store.subscribe("ch", print)
        await store.close()


async def test_a_loss_is_noticed_however_much_others_have_written_since(tmp_path, clock):
    server = RedisServer(tmp_path)
    with server.running():
        writer, watcher = await open_store(server.url, clock), await open_store(server.url, clock)
        server.command("SAVE")
        await writer.commit([Put("t", "lost", b"")])
        assert await watcher.epoch() == ""
        await writer.close()
        server.process.kill()
    with server.running():
        newcomer = await open_store(server.url, clock)
        for _ in range(5):
            await newcomer.commit([Put("t", "later", b"")])
        with pytest.raises(StoreError, match="lost its latest writes"):
            await watcher.commit([Put("t", "built on what was lost", b"")])
        await watcher.commit([Put("t", "afresh", b"")])
        assert "" != await newcomer.epoch() == await watcher.epoch()
        await newcomer.close()
        await watcher.close()
