"""Respells values from a client's configuration: its variables as ours, and its secrets as new ones."""

import re
from collections.abc import Container, Mapping
from pathlib import Path

from gateway.base.redaction import MASK, Redactor, is_secret_key

WORKSPACE = "WORKSPACE_FOLDER"
_PROJECT_NAMES = ("workspaceFolder", "workspaceRoot", "workspacePath", "cwd", "CLAUDE_PROJECT_DIR")
_LAUNCHERS = ("npx", "bunx", "pnpx", "uvx")
_SHORT_FLAGS = {
    "-k": "key",
    "-t": "token",
    "-s": "secret",
    **dict.fromkeys(("-p", "-P", "-a", "-w"), "password"),
}
_NO_SECRET = re.compile(r"|-.*|(\d{1,5}[.:]?){1,6}(?<!\d{6})(/\w+)?|([~./]|[A-Za-z]:\\|@[\w-]+/|\w+://).*")
# An argument after the one before it: mysql's -pSECRET, and curl's -u name:SECRET.
_JOINED = re.compile(
    r"(?s).* -p((?=\S*\d)(?=\S*[A-Za-z])[^\s$=]{6,})|(?:-u|--user) [\w.@-]+:(?!\d+$)([^\s$]+)"
)
_ORACLE_LOGIN = re.compile(r"(\w+/)([^\s/@]+)(@(?!sha256)[\w.-]+(?::\d+)?/[\w.-]+)")
_CLIENT_VARIABLE = re.compile(r"\$\{(?:(env|input|file):([^{}]+)\}|([A-Za-z_]\w*|/)(?::-([^{}]*))?\})?")
_SECRET_NAME = re.compile(r"(?i)(^|[^a-z])(keys?|pat|pw|auth|dsn|session|sig)([^a-z]|$)|[a-z]key$")
_PLAIN_NAME = re.compile(
    r"(?i)^--no-|(project|issue|space|sort)[_-]key$|[_-](name|type|mode|url|ur[il]s?|file|path|dir)$"
)
_PLAIN_VALUE = re.compile(
    r"(?i)true|false|yes|no|on|off|none|(~|\.{1,2}|[a-z]:)?[/\\][\w ./\\-]*[./\\][\w .-]*"
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=:-]{20,}", re.ASCII)
_WORDS = re.compile(r"[A-Za-z]+\d?([_:-]([A-Za-z]+\d?|v?\d{1,8}[a-z]?))+")
_SCHEME = r"(?:(?i:bearer|basic|token) +)"
_VALUE = r"""[^\s"'\\;,&]+"""
_IN_URL = re.compile(r"(://[^/:@\s]*:)([^/\s]+)(?=@)|([?&;]([\w.-]+)=)([^&#;\s]+)|(/)([^/?#@\s]+)")
# Where a secret can be inside a longer text, such as a shell command or a connection string.
_IN_TEXT = re.compile(
    r"""\$\{[^{}]*\}|(?P<url>\b[a-z][\w+.-]*://[^\s"']+)"""
    rf"""|(?P<before>(?:(?<![\w-])(?P<flag>--[\w-]+) +["']?(?!-)"""
    r"""|(?P<name>\b[A-Za-z][\w.-]*)\\?["']?[=:] ?\\?["']?(?!//))"""
    rf"{_SCHEME}?|(?P<scheme>\b[Bb]earer +))(?P<value>{_VALUE})"
    r"|(?<![\w/\\@:.-])(?P<word>[\w+=:.-]{16,})"
)


class Variables:
    def __init__(self) -> None:
        self.needed: dict[str, str] = {}  # name: what it stands for
        self._values: dict[str, object] = {}

    @property
    def secrets(self) -> dict[str, str]:
        return {name: value for name, value in self._values.items() if isinstance(value, str)}

    def claim(self, wanted: str, server: str, secret: object, meaning: str) -> str:
        """A name that stands for this secret and no other."""
        choices = (wanted, f"{server}_{wanted}", *(f"{wanted}_{n}" for n in range(2, len(self._values) + 3)))
        name = next(n for n in map(_identifier, choices) if self._values.setdefault(n, secret) == secret)
        return self.refer(name, meaning)

    def refer(self, name: str, meaning: str) -> str:
        self._values.setdefault(name, None)
        self.needed.setdefault(name, meaning)
        return f"${{{name}}}"


class Respeller:
    """For one server's values."""

    def __init__(
        self, variables: Variables, server: str, source: Path, project: Path | None, inputs: Mapping[str, str]
    ) -> None:
        self._variables = variables
        self._server = server
        self._where = f"of {server} in {source}"
        self._source = source
        self._within: str | None = None  # names the variable whose value is being scanned
        self._inputs = inputs
        self._known = {
            **(dict.fromkeys(_PROJECT_NAMES, str(project)) if project else {}),
            **({"workspaceFolderBasename": project.name} if project else {}),
            **dict.fromkeys(("pathSeparator", "/"), "/"),
            "extensionPath": str(source.absolute().parent),
            "userHome": str(Path.home()),
        }

    def plain(self, text: str, own: Container[str] = (), label: str = "") -> str:
        """With the client's variables in our syntax. Those that are the server's `own` are left to it."""

        def respell(match: re.Match[str]) -> str:
            kind, scoped, name, default = match.groups()
            if kind == "file":  # only opencode reads it; to any other client it is text
                is_read = Path(self._source).name.startswith("opencode")
                place = Path(self._source).absolute().parent / Path(scoped).expanduser()
                return f"${{file:{place}}}" if is_read else f"${match[0]}"
            if name in self._known:
                return self._known[name]
            if name in _PROJECT_NAMES:
                return self._variables.refer(WORKSPACE, "the project's folder")
            if not scoped and (name is None or name in own or name.islower()):
                return f"${match[0]}"
            if scoped:
                name = scoped if kind == "env" and scoped.isidentifier() else _identifier(scoped)
                default = self._inputs.get(scoped) if kind == "input" else None
            if (
                default is not None
                and "}" not in default
                and not any(_is_secret(each, default) for each in (name, label))
            ):
                return f"${{{name}:-{default}}}"
            meaning = f"{scoped or name} {self._where}"
            if kind == "input":  # another file's prompt of that name is another secret
                return self._variables.claim(name, self._server, (self._source, scoped), meaning)
            return self._variables.refer(name, meaning)

        return _CLIENT_VARIABLE.sub(respell, text)

    def value(self, text: str, label: str = "", name: str | None = None, own: Container[str] = ()) -> str:
        """The same, without secrets. `label` is the key or flag that the text is the value of."""
        if "${" in text or not _is_secret(label, text, whole=True):
            self._within = name and f" in {name}"
            scanned = self._scan(self.plain(text, own, label))
            self._within = None
            return scanned
        scheme = match[0] if (match := re.match(_SCHEME, text)) else ""
        return scheme + self._hide(text.removeprefix(scheme), "token" if scheme else label, name)

    def arguments(self, command: str, arguments: list[str], own: Container[str]) -> list[str]:
        respelled = []
        launching = Path(command).stem in _LAUNCHERS  # whose own -p is a package
        for before, text in zip(["", *arguments], arguments, strict=False):
            launching &= text.startswith("-") or before in ("-p", "--package", "--from")
            if not launching and (label := _short_label(before, text)):
                respelled.append(self._hide(text, label))
            elif joined := _JOINED.fullmatch(f"{before} {text}"):
                respelled.append(
                    text.removesuffix(secret := joined[1] or joined[2]) + self._hide(secret, "password")
                )
            elif (named := re.fullmatch(r"(-{0,2}[\w.-]+)=([^;]+)", text)) and not _looks_secret(named[1]):
                respelled.append(f"{named[1]}={self.value(named[2], named[1], own=own)}")
            else:
                flag = re.fullmatch(r"--?[\w-]+", before) and not text.startswith("--")
                respelled.append(self.value(text, before if flag else "", own=own))
        return respelled

    def _scan(self, text: str) -> str:
        def in_url(match: re.Match[str]) -> str:
            part, label = match[2] or match[5] or match[7], "password" if match[1] else match[4] or ""
            hidden = "${" not in part and _is_secret(label, part)
            return match[0].removesuffix(part) + self._hide(part, label) if hidden else match[0]

        def in_text(match: re.Match[str]) -> str:
            if match["url"]:
                return _IN_URL.sub(in_url, match[0])
            if not (part := match["value"] or match["word"]) or match["name"] == "sha256":  # pins an image
                return match[0]
            before, label = match["before"] or "", match["flag"] or match["name"] or ""
            label = "token" if re.search(f"{_SCHEME}$", before) and not match["flag"] else label
            if "${" not in part and _is_secret(label, part, whole=True):
                return before + self._hide(part, label)
            return before + self._scan(part) if before else part

        if (login := _ORACLE_LOGIN.fullmatch(text)) and "${" not in login[2]:
            return login[1] + self._hide(login[2], "password") + login[3]
        return _IN_TEXT.sub(in_text, text)

    def _hide(self, secret: str, label: str, name: str | None = None) -> str:
        label = label.strip("-") or "secret"
        wanted = name or f"{self._server}_{label}"
        return self._variables.claim(
            wanted, self._server, secret, f"the {label}{self._within or ''} {self._where}"
        )


def _is_secret(label: str, text: str, *, whole: bool = False) -> bool:
    """With `whole`, not if it is a longer text, in which only a part may be."""
    named = (is_secret_key(label) or _SECRET_NAME.search(label)) and not _PLAIN_NAME.search(label)
    count = text.isdigit() and len(text) < 7 and not re.search(r"(?i)pass|pw|pin", label)
    if named and text and not count and not _PLAIN_VALUE.fullmatch(text):
        return True
    return (
        not whole or (re.fullmatch(r"[\w+/:.-]+=*", text) is not None and "://" not in text)
    ) and _looks_secret(text)


def _short_label(flag: str, text: str) -> str | None:
    """A letter says little: -p is a password, a port, a path or a package. So its value decides."""
    if flag not in _SHORT_FLAGS or "${" in text or _NO_SECRET.fullmatch(text):
        return None
    is_mixed = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[^/:\s]{8,}", text)
    return _SHORT_FLAGS[flag] if flag.lower() in ("-p", "-k") or is_mixed else None


def _looks_secret(text: str) -> bool:
    return bool(_RANDOM.fullmatch(text) and not _WORDS.fullmatch(text)) or MASK in Redactor().text(
        text, len(text)
    )


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_")
    return name if name[:1].isalpha() else f"MCP_{name}"
