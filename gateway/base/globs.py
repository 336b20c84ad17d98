"""Globs over names, as the configuration and policy files write them."""

import fnmatch
import re
from collections.abc import Callable
from functools import lru_cache


@lru_cache(maxsize=4096)
def matcher(globs: tuple[str, ...], any_case: bool = False) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)", re.IGNORECASE * any_case).match


def literal_start(glob: str) -> str:
    """What every name that it matches starts with."""
    return re.split(r"[*?\[]", glob)[0]
