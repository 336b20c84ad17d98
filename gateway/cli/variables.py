"""Respells values from a client's configuration: its variables as ours, and its secrets as new ones."""

import re
from pathlib import Path

from gateway.redaction import MASK, Redactor, is_secret_key

_CLIENT_VARIABLE = re.compile(r"\$\{(?:(?:env|input):([^{}]+)|([A-Za-z_]\w*|/)(:-[^{}]*)?)\}")
_SECRET_NAME = re.compile(r"(?i)(^|[^a-z])(keys?|pat|pw|auth|dsn|session|sig|code)([^a-z]|$)")
_RANDOM = re.compile(r"(?=[\w+=-]*\d)(?=[\w+=-]*[A-Za-z])[\w+=-]{20,}", re.ASCII)
_WORDS = re.compile(r"([A-Za-z]+|\d+)([_-]([A-Za-z]+|v?\d+))+")
_IN_URL = re.compile(
    r"(://[^/:@\s]*:)([^/\s]+)(?=@)|(://)([^/:@\s]+)(?=@)|([?&;]([\w.-]+)=)([^&#;\s]+)|(/)([^/?#\s]+)"
)
_SCHEME = re.compile(r"(?i)(bearer|basic|token) +")
_NAMED = re.compile(r"(-{0,2}[\w.-]+)(=|: *)(?!//)(.+)", re.DOTALL)


class Variables:
    def __init__(self) -> None:
        self.needed: dict[str, str] = {}  # name: what it stands for
        self.source = self.workspace = Path()  # of the server being read
        self._values: dict[str, str | None] = {}
        self._redactor = Redactor()

    def plain(self, text: str, server: str) -> str:
        """`text` with the client's variables in our syntax."""
        known = {
            "workspaceFolder": str(self.workspace),
            "workspaceFolderBasename": self.workspace.name,
            "userHome": str(Path.home()),
            "pathSeparator": "/",
            "/": "/",
        }

        def respell(match: re.Match[str]) -> str:
            if match[0] == "${":
                return "$${"
            if match[2] in known:
                return known[match[2]]
            if match[3]:
                return f"${{{match[2]}:-{match[3][2:]}}}"
            name = match[1] or match[2]
            name = _identifier(name) if match[0].startswith("${input:") or not name.isidentifier() else name
            self.needed.setdefault(name, f"{match[0]} of {server} in {self.source}")
            self._values.setdefault(name, None)
            return f"${{{name}}}"

        return re.sub(rf"{_CLIENT_VARIABLE.pattern}|\$\{{", respell, text)

    def value(self, text: str, server: str, label: str = "", *, name: str | None = None) -> str:
        """The same, without secrets. `label` is the key or flag that the text is the value of."""
        if not text or _CLIENT_VARIABLE.search(text):
            return self.plain(text, server)
        name = name or f"{server}_{label.strip('-') or 'secret'}"
        if "://" in text and not _is_secret_name(label) and " " not in text and '"' not in text:
            return self.url(text, server)
        is_path = text.startswith(("/", "./", "~/")) and not _RANDOM.search(text)
        if (_is_secret_name(label) and not is_path) or self._looks_secret(text):
            scheme = match[0] if (match := _SCHEME.match(text)) else ""
            name = f"{server}_token" if scheme else name
            return scheme + self._hide(text.removeprefix(scheme), name, server, label or "an argument")
        return self.plain(text, server)

    def arguments(self, arguments: list[str], server: str) -> list[str]:
        respelled = []
        for before, text in zip(["", *arguments], arguments, strict=False):
            flag = before if before.startswith("-") and "=" not in before else ""
            if named := _NAMED.fullmatch(text):
                respelled.append(named[1] + named[2] + self.value(named[3], server, named[1]))
            else:
                respelled.append(self.value(text, server, "" if text.startswith("-") else flag))
        return respelled

    def url(self, text: str, server: str) -> str:
        def hide(match: re.Match[str]) -> str:
            before, part = match[1] or match[3] or match[5] or match[8], match[match.lastindex or 0]
            label = "password" if match[1] else match[6] or "secret"
            secret = match[1] or _is_secret_name(match[6] or "") or self._looks_secret(part)
            if not secret or "${" in part:
                return match[0]
            return before + self._hide(part, f"{server}_{label}", server, f"the {label} in a URL")

        return _IN_URL.sub(hide, self.plain(text, server))

    def _looks_secret(self, text: str) -> bool:
        random = _RANDOM.fullmatch(text) and not _WORDS.fullmatch(text)
        return bool(random) or MASK in self._redactor.text(text, len(text))

    def _hide(self, secret: str, wanted: str, server: str, what: str) -> str:
        choices = (wanted, f"{server}_{wanted}", *(f"{wanted}_{n}" for n in range(2, len(self._values) + 3)))
        name = next(n for n in map(_identifier, choices) if self._values.setdefault(n, secret) == secret)
        self.needed.setdefault(name, f"{what} of {server} in {self.source}")
        return f"${{{name}}}"


def _is_secret_name(label: str) -> bool:
    return is_secret_key(label) or _SECRET_NAME.search(label) is not None


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_")
    return name if name[:1].isalpha() else f"MCP_{name}"
