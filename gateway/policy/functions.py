"""The functions that the gateway adds to CEL. Text that servers might read in different ways is an error."""

import posixpath
import re
from ipaddress import IPv4Address, IPv6Address
from urllib.parse import urlsplit

AMBIGUOUS_PATH = "a path can be read in more than one way"
AMBIGUOUS_URL = "a URL has no host, or can be read in more than one way"

_HOST_NAME = re.compile(r"(?:[a-z0-9_-]+\.)*([a-z0-9_-]+)")


def path_within(path: str, folder: str) -> bool:
    """Whether it is the folder or lies below it. A relative path depends on a folder that is not known."""
    readings = {path, path.strip(), path.replace("\\", "/")}
    answers = {_is_within(reading, folder) for reading in readings}
    if len(answers) > 1:
        raise ValueError(AMBIGUOUS_PATH)
    return answers.pop()


def _is_within(path: str, folder: str) -> bool:
    if not (path.startswith("/") and folder.startswith("/")):
        return False
    path, folder = (posixpath.normpath("/" + each.lstrip("/")).rstrip("/") + "/" for each in (path, folder))
    return path.startswith(folder)


def url_host(text: str) -> str:
    """In lower case, with no user, port, brackets or final dot."""
    try:
        return _host(text)
    except ValueError:
        raise ValueError(AMBIGUOUS_URL) from None


def _host(text: str) -> str:
    parts = urlsplit(text)
    authority, host, _port = parts.netloc, (parts.hostname or "").removesuffix("."), parts.port
    # Browsers drop tabs and line breaks, end the host at a backslash, and fold other scripts' dots.
    is_plain = text.isprintable() and authority.isascii() and not set(authority) & set("\\ ")
    if not (is_plain and parts.scheme and text[0] != " " and authority.count("@") < 2):
        raise ValueError
    if "[" in authority or "]" in authority:
        if not re.fullmatch(r"\[[0-9a-fA-F:.]+\](:\d*)?", authority.rpartition("@")[2]):
            raise ValueError
        address = IPv6Address(host)
        return str(address.ipv4_mapped or address)
    if (name := _HOST_NAME.fullmatch(host)) is None:
        raise ValueError
    # 2130706433, 0x7f.1 and 127.1 all lead to 127.0.0.1.
    return str(IPv4Address(host)) if name[1].isdigit() or name[1].startswith("0x") else host
