"""The settings under which Redis can lose a write that it has acknowledged."""

from typing import Any

from redis.exceptions import ResponseError

from gateway.store.contract import IF_LOST
from gateway.store.redis.client import RedisClient


async def risks_of(client: RedisClient) -> list[str]:
    info: dict[str, Any] = {}
    settings: dict[Any, Any] = {}
    risks = []
    try:
        info = await client.info()
        settings = await client.config_get("*fsync*", "save")
    except ResponseError:  # managed services often hide CONFIG
        risks.append("cannot read Redis's settings; make sure of appendonly yes and appendfsync always")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        risks.append(f"Redis may evict the gateway's data ({policy}); set maxmemory-policy noeviction")
    if info and not info.get("aof_enabled"):
        loss = "all that is newer than its last snapshot" if settings.get("save") != "" else "everything"
        risks.append(f"a restart of Redis loses {loss}; {IF_LOST}. Set appendonly yes and appendfsync always")
    elif (fsync := settings.get("appendfsync", "always")) != "always":
        risks.append(f"a crash can lose Redis's last writes ({fsync}); {IF_LOST}. Set appendfsync always")
    elif settings.get("no-appendfsync-on-rewrite") == "yes":
        risks.append(f"a crash can lose Redis's last writes; {IF_LOST}. Set no-appendfsync-on-rewrite no")
    if info.get("connected_slaves") or client.sentinels is not None:
        risks.append(f"a failover of Redis loses the writes that its replica had not received; {IF_LOST}")
    return risks
