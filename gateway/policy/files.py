"""Reads policy files into a rulebook."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gateway.policy.model import Effect, PolicyFile
from gateway.policy.rulebook import Rulebook
from gateway.settings.document import ConfigError, read_document


def load_files(
    paths: Sequence[Path], environment: Mapping[str, str], named: set[Path] | None = None
) -> list[PolicyFile]:
    files, homes = [], dict[str, Path]()
    for path in paths:
        file = read_document(path, PolicyFile, environment, files=named)
        rules = [replace(rule, name=rule.name or f"{path.stem}#{n}") for n, rule in enumerate(file.rules, 1)]
        for rule in rules:
            if rule.name in homes:
                raise ConfigError(f"{path}: the rule '{rule.name}' is in {homes[rule.name]} too; rename one")
            homes[rule.name] = path
        files.append(replace(file, rules=tuple(rules)))
    return files


def load_rulebook(paths: Sequence[Path], default: Effect, named: set[Path] | None = None) -> Rulebook:
    """`named` gets the files that `${file:PATH}` names."""
    return Rulebook(load_files(paths, os.environ, named), default)
