"""The templates. Whatever they print is escaped, and has its invisible characters spelled out."""

import re
from datetime import UTC, datetime
from typing import Any, get_args

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from gateway.activity.events import Outcome
from gateway.base.escaping import readable, spelled_out, visible, visible_json
from gateway.catalog.pins.diff import in_words
from gateway.console.pages.page import counted

MAX_MARKS = 2000
_RTL = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]"
_RIGHT_TO_LEFT = re.compile(f"{_RTL}+(?: {_RTL}+)*")
_ESCAPE = re.compile(r"(\\u[0-9a-fA-F]{4})|\\.")


def _printed(value: Any) -> Any:
    return visible(value) if type(value) is str else "" if value is None else value


def _document(document: msgspec.Raw, limit: int | None = None) -> Markup:
    """Indented JSON, with the escapes that stand for invisible characters highlighted."""
    if limit is not None and len(document) > limit:
        return escape(f"{_preview(document, limit)}\n({len(document):,} bytes in all)")
    text = str(escape(visible_json(document)))
    text = _ESCAPE.sub(lambda match: f"<mark>{match[0]}</mark>" if match[1] else match[0], text, MAX_MARKS)
    # Isolated, so that right-to-left words read properly and cannot move what stands beside them.
    return Markup(_RIGHT_TO_LEFT.sub(r"<bdi>\g<0></bdi>", text))


def _preview(document: msgspec.Raw, limit: int = 140) -> str:
    start = " ".join(bytes(memoryview(document)[:limit]).decode(errors="ignore").split())
    return visible(start) + "…" * (len(document) > limit)


def _prose(text: str) -> Markup:
    """What a person or a model wrote to be read."""
    return escape("\n".join(map(readable, text.replace("\r\n", "\n").expandtabs(4).split("\n"))))


def _spelled(text: str) -> Markup:
    """With every invisible character marked, even one that an emoji or a script is written with."""
    pieces = (
        f"<mark>{piece}</mark>" if hidden else str(escape(piece)) for piece, hidden in spelled_out(text)
    )
    return Markup(_RIGHT_TO_LEFT.sub(r"<bdi>\g<0></bdi>", "".join(pieces)))


def _typed(text: str) -> Markup:
    """The value of a field, which must come back as it was."""
    return escape(text.encode(errors="replace").decode())


def _when(moment: datetime | None) -> Markup:
    if moment is None:
        return Markup("")
    return Markup('<time datetime="{}">{}</time>').format(moment.isoformat(timespec="seconds"), _utc(moment))


def _utc(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size or seconds == size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _milliseconds(value: float) -> str:
    return f"{value / 1000:,.1f} s" if value >= 1000 else f"{value:.{int(value < 100)}f} ms"


templates = Environment(
    loader=PackageLoader("gateway.console"),
    autoescape=True,
    finalize=_printed,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {
    "document": _document,
    "preview": _preview,
    "prose": _prose,
    "spelled": _spelled,
    "in_words": in_words,
    "typed": _typed,
    "counted": counted,
    "when": _when,
    "utc": _utc,
    "span": _span,
    "ms": _milliseconds,
    "amount": "{:,f}".format,
    "count": "{:,}".format,
    "words": lambda name: name.replace("_", " "),
}
templates.globals |= {
    "OUTCOMES": get_args(Outcome),
    **dict.fromkeys(("visit", "page", "notice", "refusal", "updates")),
}
