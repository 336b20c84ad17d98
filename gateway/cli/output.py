"""What commands print: JSON, a table on a terminal, or tab-separated lines in a pipe."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec.json import encode
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn
from rich.table import Table
from rich.text import Text

from gateway.base.escaping import readable, visible, visible_json

_TIME = re.compile(r"(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)(\.\d+)?Z")
_PROSE = ("description", "error", "memory", "note", "reason", "tags")


def print_json(value: Any) -> None:
    print(visible_json(encode(value)), flush=True)


def print_rows(rows: Sequence[Mapping[str, Any]], columns: Sequence[str], as_json: bool, empty: str) -> None:
    if as_json:
        print_json({"items": rows})
    elif not rows:
        print(empty, file=sys.stderr)
    elif sys.stdout.isatty():
        table = Table(box=None, pad_edge=False)
        columns = [column for column in columns if any(row.get(column) not in (None, []) for row in rows)]
        for column in columns:
            table.add_column(column.replace("_", " "), overflow="fold", no_wrap=column == "id")
        for row in rows:
            table.add_row(*(Text(_field(row, column)) for column in columns))
        Console().print(table)
    else:
        for line in [columns, *([_field(row, column) for column in columns] for row in rows)]:
            print("\t".join(line))


def print_line(row: Mapping[str, Any], widths: Mapping[str, int], as_json: bool) -> None:
    """One row of a table whose later rows are not known yet."""
    if as_json:
        print(visible(encode(row).decode()), flush=True)
    elif sys.stdout.isatty():
        print("  ".join(_field(row, column).ljust(width) for column, width in widths.items()), flush=True)
    else:
        print("\t".join(_field(row, column) for column in widths), flush=True)


def print_record(record: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(record)
        return
    width = max(map(len, record)) + 2
    for name, value in record.items():
        if value not in (None, [], ""):
            nested = isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict))
            shown = visible_json(encode(value)) if nested else _field(record, name)
            print(name.ljust(width) + shown.replace("\n", "\n" + " " * width))


@contextmanager
def counting(things: str) -> Iterator[Callable[[], None]]:
    """Shows the progress of long work on a terminal. Call what it gives once for each thing."""
    columns = SpinnerColumn(), TextColumn(f"{{task.completed}} {things}")
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
    ) as bars:
        bar = bars.add_task("", total=None)
        yield lambda: bars.advance(bar)


def _field(record: Mapping[str, Any], name: str) -> str:
    return _as_text(record.get(name), readable if name in _PROSE else visible)


def _as_text(value: Any, escape: Callable[[str], str]) -> str:
    if value is None or value == []:
        return "-"
    if isinstance(value, list):
        return ", ".join(_as_text(each, escape) for each in value)
    if not isinstance(value, str):
        return visible(encode(value).decode())
    return f"{time[1]} {time[2]}Z" if (time := _TIME.fullmatch(value)) else escape(value)
