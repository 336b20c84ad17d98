"""The tokens from `mcp-gateway login`, in a file that only its user can read."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import typer
from msgspec import Struct

from gateway.cli.files import new_private_file, reporting


class SavedLogin(Struct, frozen=True):
    access_token: str
    refresh_token: str
    expires_at: float


Logins = dict[str, SavedLogin]  # by the gateway's URL; the last one is the default


def logins_file() -> Path:
    return Path(typer.get_app_dir("mcp-gateway")) / "logins.json"


def saved_logins() -> Logins:
    with reporting(file := logins_file(), msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Logins) if file.exists() else {}


@contextmanager
def changing_logins() -> Iterator[Logins]:
    """One command at a time, since a refresh token works only once."""
    with ExitStack() as stack:
        with reporting(file := logins_file()):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(file.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        yield (logins := saved_logins())  # a failure here is the caller's to report, or to outwait
        with reporting(file):
            (new := file.with_suffix(".new")).unlink(missing_ok=True)
            with new_private_file(new) as stream:
                stream.write(msgspec.json.encode(logins))
            new.replace(file)
