"""The detectors by the names that a guard's `find` has."""

import re
from collections.abc import Iterable
from typing import Literal

from gateway.base.detectors import personal
from gateway.base.detectors.detector import Detector
from gateway.base.detectors.secrets import SECRET_WORDS, SECRETS, SPOKEN_SECRETS

DetectorKind = Literal["secrets", "card", "iban", "us_ssn", "email"]
Find = tuple[int, int, str]  # where it starts and ends, and its kind

DETECTORS: dict[DetectorKind, tuple[Detector, ...]] = {
    "secrets": SECRETS + SPOKEN_SECRETS,
    "card": (personal.CARD,),
    "iban": (personal.IBAN,),
    "us_ssn": (personal.US_SSN,),
    "email": (personal.EMAIL,),
}
# A name that may say what the value under it is.
TELLING_NAME = re.compile(
    f"{SECRET_WORDS}|pwd|_pass|{personal.CARD_WORDS}|{personal.SSN_WORDS}", re.IGNORECASE
)


def merged(finds: Iterable[Find]) -> list[Find]:
    """In order. Those that overlap become one, of the first one's kind."""
    joined: list[Find] = []
    for start, end, kind in sorted(finds):
        if joined and start < joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1]), joined[-1][2]
        else:
            joined.append((start, end, kind))
    return joined


def masked(text: bytes, finds: Iterable[Find], mask: str) -> bytes:
    """`finds` are merged, and `mask` may have `{kind}` in it."""
    parts, done = [], 0
    for start, end, kind in finds:
        parts += [text[done:start], mask.format(kind=kind).encode()]
        done = end
    return b"".join([*parts, text[done:]])
