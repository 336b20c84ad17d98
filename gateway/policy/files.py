"""Reads policy files into a rulebook."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gateway.policy.model import NAMED, Effect, PolicyFile
from gateway.policy.rulebook import Rulebook
from gateway.settings.document import ConfigError, read_document


def load_files(
    paths: Sequence[Path], environment: Mapping[str, str], named: set[Path] | None = None
) -> list[PolicyFile]:
    files, homes = [], dict[tuple[str, str], Path]()
    for path in paths:
        file = read_document(path, PolicyFile, environment, files=named)
        for key in NAMED:
            prefix = f"{path.stem}#" if key == "rules" else f"{path.stem}#{key[:-1]}-"
            entries = [
                replace(each, name=each.name or f"{prefix}{n}")
                for n, each in enumerate(getattr(file, key), 1)
            ]
            for name in (entry.name for entry in entries):
                if home := homes.get((key, name)):
                    raise ConfigError(f"{path}: the {key[:-1]} '{name}' is in {home} too; rename one")
                homes[key, name] = path
            file = replace(file, **{key: tuple(entries)})
        files.append(file)
    return files


def load_rulebook(paths: Sequence[Path], default: Effect, named: set[Path] | None = None) -> Rulebook:
    """`named` gets the files that `${file:PATH}` names."""
    return Rulebook(load_files(paths, os.environ, named), default)
