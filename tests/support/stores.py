"""The engines, and a server for each that needs one."""

from tests.support.postgres import PostgresServer
from tests.support.processes import RedisServer

ENGINES = ("sqlite", "redis", "postgresql")


def durable_server(engine, folder):
    """One that is set up as the manual says."""
    if engine == "redis":
        return RedisServer(folder, "--appendonly", "yes", "--appendfsync", "always")
    return PostgresServer(folder)
