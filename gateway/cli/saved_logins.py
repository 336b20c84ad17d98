"""The tokens from `mcp-gateway login`, in a file that only its user can read."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import typer
from msgspec import Struct

from gateway.cli.files import new_private_file, reporting


class Login(Struct, frozen=True):
    access_token: str
    refresh_token: str
    expires_at: float


Logins = dict[str, Login]  # by the gateway's URL; the last one is the default


def logins_file() -> Path:
    return Path(typer.get_app_dir("mcp-gateway")) / "logins.json"


def saved_logins() -> Logins:
    with reporting(file := logins_file(), msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Logins) if file.exists() else {}


@contextmanager
def changing_logins() -> Iterator[Logins]:
    """One command at a time, since a refresh token works only once."""
    with reporting(file := logins_file()):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with file.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            logins = saved_logins()
            yield logins
            (new := file.with_suffix(".new")).unlink(missing_ok=True)
            with new_private_file(new) as stream:
                stream.write(msgspec.json.encode(logins))
            new.replace(file)
