"""The terms that a tool is found by, and those that a query looks for."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from gateway.search.document import Terms
from gateway.search.terms import query_terms, terms_of

K1, B = 1.2, 0.75  # BM25's usual values
NAME, SERVER, DESCRIPTION, PARAMETER, PARAMETER_DESCRIPTION = 4, 2, 1, 0.5, 0.25  # what a word weighs in each
INEXACT = 0.5  # of a query's word, when it matches only by a synonym or by its start
START_LETTERS = 4  # so that `wiki` finds wikipedia, and `configuration` finds config
MAX_CHARACTERS, MAX_PARAMETERS, MAX_PARAMETER_CHARACTERS = 2000, 64, 200
MAX_EMBEDDED_DESCRIPTION = 300

_CASE_CHANGE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_IDENTIFIER = re.compile(r"[A-Za-z0-9]+(?:[_.-]+[A-Za-z0-9]+)*")
# Authors of tools pick one of each line, and whoever searches may pick another.
_SYNONYMS = """
get fetch retrieve obtain read load show view display open
list enumerate browse
search find query lookup look locate
create make new generate add insert build produce draw
write save store put export
update edit modify change set alter patch
delete remove erase drop destroy purge clear
run execute invoke start launch
stop cancel kill abort terminate
send post publish
directory folder dir
image picture photo
document doc
information info detail
database db
web website webpage site url
"""
_MEANING = {
    term: f"={terms[0]}" for line in _SYNONYMS.split("\n") for terms in [terms_of(line)] for term in terms
}


class ToolText(Struct, frozen=True):
    server: str
    name: str
    title: str
    description: str
    parameters: str
    parameter_descriptions: str

    @classmethod
    def of(cls, server: str, name: str, definition: dict[str, Any]) -> "ToolText":
        title = definition.get("title") or (definition.get("annotations") or {}).get("title") or ""
        parameters = list(islice(_parameters(definition["inputSchema"]), MAX_PARAMETERS))
        return cls(
            server,
            name[:MAX_PARAMETER_CHARACTERS],
            str(title)[:MAX_PARAMETER_CHARACTERS],
            (definition.get("description") or "")[:MAX_CHARACTERS],
            " ".join(name[:MAX_PARAMETER_CHARACTERS] for name, _ in parameters),
            " ".join(about[:MAX_PARAMETER_CHARACTERS] for _, about in parameters),
        )

    def terms(self) -> Terms:
        named, server = terms_of(_with_parts(self.name)), terms_of(self.server)
        described = terms_of(f"{self.title} {self.description}")
        weights = defaultdict[str, float](float, {_whole(self.name): NAME})
        for weight, terms in (
            (NAME, [*named, *_meanings(named), *_starts(named)]),
            (SERVER, [*server, *_starts(server)]),
            (DESCRIPTION, described),
            (PARAMETER, terms_of(_split(self.parameters))),
            (PARAMETER_DESCRIPTION, terms_of(self.parameter_descriptions)),
        ):
            for term in terms:
                weights[term] += weight
        return weights

    def sentence(self) -> str:
        """To embed."""
        name, parameters = _split(f"{self.server} {self.name}"), _split(self.parameters)
        return (
            f"{name}: {self.description[:MAX_EMBEDDED_DESCRIPTION]} {parameters[:MAX_EMBEDDED_DESCRIPTION]}"
        )


def terms_wanted(query: str) -> Terms:
    words = query_terms(_with_parts(query))
    # A tool's name as it is written, with or without a prefix, finds that tool first.
    names = [each for each in _IDENTIFIER.findall(query) if _split(each) != each or each == query.strip()]
    return {
        **dict.fromkeys([*_meanings(words), *_starts(words)], INEXACT),
        **dict.fromkeys(words, 1),
        **{_whole(part): NAME for name in names for part in (name, name.partition("__")[2]) if part},
    }


def _parameters(schema: dict[str, Any], depth: int = 2) -> Iterator[tuple[str, str]]:
    """Each with its description and the values that it may have."""
    for name, each in (schema.get("properties") or {}).items():
        about = each if isinstance(each, dict) else {}
        yield name, " ".join(map(str, [about.get("description") or "", *about.get("enum", ())]))
        if depth:
            yield from _parameters(about, depth - 1)


def _split(text: str) -> str:
    return re.sub(r"[_.-]+", " ", _CASE_CHANGE.sub(" ", text))


def _with_parts(text: str) -> str:
    """`GitHub` stays a word beside `Git Hub`."""
    return " ".join([_split(text), *filter(_CASE_CHANGE.search, re.findall("[A-Za-z0-9]+", text))])


def _whole(name: str) -> str:
    return "'" + "".join(filter(str.isalnum, name)).casefold()


def _meanings(terms: list[str]) -> list[str]:
    return [_MEANING[term] for term in terms if term in _MEANING]


def _starts(terms: list[str]) -> list[str]:
    return [f"^{term[:START_LETTERS]}" for term in terms if len(term) >= START_LETTERS]
