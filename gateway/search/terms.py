"""From text to the terms that it is found by."""

import re
import threading
import unicodedata
from functools import lru_cache

import Stemmer

MAX_TERM_LENGTH = 64
# Left out of a query that has other words: in a question they say nothing about its subject.
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about an and any are as at be been by can could did do does for from had has have he her him his
    how i if in into is it its me my of on or our s she should so t that the their them there they
    this to was we were what when where which who whom why will with would you your""",
    )
)
_NAME = re.compile(r"(?<=[\w,] )[A-Z][A-Za-z]+|\b[A-Z]{2,}\b")  # Will, May, IT: no function words
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, whose words have no spaces between them or take endings.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
    "\u3005\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
)
_RUNS = re.compile(f"([{_UNSPACED}]+)|([^ {_UNSPACED}]+)")
# Accents, Hebrew points, Arabic vowel signs, joiners and variation selectors, which people leave out at will.
_OPTIONAL_MARK = re.compile(
    "[\u00ad\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u065f\u0670\u200c\u200d\ufe00-\ufe0f]"
)
_MARKS = re.compile("[\u2120\u2122]")  # which would turn into the letters SM and TM
_PLAIN = dict(zip("øłđðħ\u0131", "olddhi", strict=True)) | {"æ": "ae", "œ": "oe"}
_stemmer, _stemmer_lock = Stemmer.Stemmer("english", 0), threading.Lock()


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        character, category = chr(code), unicodedata.category(chr(code))
        if _OPTIONAL_MARK.match(character):
            folded = ""
        elif category == "So":  # an emoji is a word
            folded = f" {character} "
        else:
            folded = _PLAIN.get(character, character) if category[0] in "LNM" else " "
        return self.setdefault(code, folded) if code < 0x20000 else folded


_FOLDING = _Folding()


def terms_of(text: str) -> list[str]:
    return list(map(_stem, _words(text)))


def query_terms(text: str) -> list[str]:
    words = _words(text)
    names = {name.lower() for name in _NAME.findall(text)} - {"and", "or"} if not text.isupper() else set()
    telling = [word for word in words if word not in _FUNCTION_WORDS or word in names]
    return list(dict.fromkeys(map(_stem, telling or words)))


def _words(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKD", _MARKS.sub(" ", text)).casefold().translate(_FOLDING)
    if folded.isascii():
        return folded.split()
    words = []
    for unspaced, word in _RUNS.findall(unicodedata.normalize("NFC", folded)):
        words += [word] if word else [*unspaced, *(unspaced[n : n + 2] for n in range(len(unspaced) - 1))]
    return words


@lru_cache(maxsize=50_000)
def _stem_short(word: str) -> str:
    with _stemmer_lock:
        return str(_stemmer.stemWord(word))


def _stem(word: str) -> str:
    return _stem_short(word[:MAX_TERM_LENGTH])
