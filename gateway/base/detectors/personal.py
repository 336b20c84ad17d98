"""Payment cards, bank accounts, US social security numbers and email addresses."""

import re
import string

from stdnum import iban

from gateway.base.detectors.detector import SPACE, START, Detector, Span

CONTEXT_BYTES = 48  # before a number that only a nearby word can tell from an id

_GAP = rf"(?:{SPACE}|-)"
_NOT_DIGITS = bytes(range(256)).translate(None, b"0123456789")
_AS_DIGITS = {ord(letter): str(int(letter, 36)) for letter in string.ascii_uppercase}
_VALUES = bytes.maketrans(b"0123456789", bytes(range(10)))
_DOUBLED = bytes.maketrans(b"0123456789", bytes((0, 2, 4, 6, 8, 1, 3, 5, 7, 9)))
# Visa, Mastercard, Mir, Discover, UnionPay and JCB; American Express; Diners Club.
_USUAL_CARD = re.compile(
    rb"(?=\d{16}$)(?:4|5[1-5]|2[2-7]|6011|62|64[4-9]|65|35)|(?=\d{15}$)3[47]|(?=\d{14}$)3(?:0[0-5]|[689])"
)
CARD_WORDS = r"(?:^|[^a-z]|\\[nrt])(?:card|cc|pan)(?:s?\b|_|n[ou])|(?-i:Card)|credit|debit|visa|maestro|amex"
SSN_WORDS = r"(?:^|[^a-z]|\\[nrt])ssn|(?-i:Ssn|SSN)|social[ _-]?security"
_CARD_WORD, _SSN_WORD = (re.compile(words.encode(), re.IGNORECASE) for words in (CARD_WORDS, SSN_WORDS))
_FILE_ENDINGS = (b".png", b".jpg", b".jpeg", b".gif", b".svg", b".webp", b".js", b".css", b".service")


def _is_part_of_a_number(text: bytes, start: int, end: int) -> bool:
    """As in a fraction, a version or a UUID."""
    before, after = text[max(start - 2, 0) : start], text[end : end + 2]
    joined = before[:1].isdigit() and before[1:] in (b".", b"-")
    return joined or (after[1:].isdigit() and after[:1] in (b".", b"-"))


def _passes_luhn(digits: bytes) -> bool:
    """A large result can have a hundred thousand to check, and stdnum takes ten times as long."""
    return (sum(digits[::-2].translate(_VALUES)) + sum(digits[-2::-2].translate(_DOUBLED))) % 10 == 0


def _card(text: bytes, start: int, end: int) -> Span | None:
    """One number in ten passes the Luhn check, so it also needs an issuer's prefix and length, or a word."""
    # Groups of four may be followed by a security code, which looks like the end of a longer number.
    while len(digits := text[start:end].translate(None, _NOT_DIGITS)) >= 12:
        if _passes_luhn(digits) and digits.strip(b"0") and not _is_part_of_a_number(text, start, end):
            is_usual = _USUAL_CARD.match(digits)
            if is_usual or _CARD_WORD.search(text, max(start - CONTEXT_BYTES, 0), start):
                return start, end
        end = max(text.rfind(b" ", start, end), start) if len(digits) > 16 else start
    return None


def _iban(text: bytes, start: int, end: int) -> Span | None:
    """Short words that follow one in groups of four look like more of it."""
    while end - start >= 15:
        number = text[start:end].decode("ascii", "ignore").replace(" ", "").upper()
        # The checksum is far quicker than stdnum's check of the country's format.
        if int((number[4:] + number[:4]).translate(_AS_DIGITS)) % 97 == 1 and iban.is_valid(number, False):
            return start, end
        end = text.rfind(b" ", start, end)
    return None


def _ssn(text: bytes, start: int, end: int) -> Span | None:
    """It has no checksum, but some numbers are never given out."""
    digits = text[start:end].translate(None, _NOT_DIGITS)
    area, group, serial = int(digits[:3]), int(digits[3:5]), int(digits[5:])
    if not (0 < area < 900 and area != 666 and group and serial) or _is_part_of_a_number(text, start, end):
        return None
    is_usual = text.count(b"-", start, end) == 2
    return (start, end) if is_usual or _SSN_WORD.search(text, max(start - CONTEXT_BYTES, 0), start) else None


def _email(text: bytes, start: int, end: int) -> Span | None:
    """Not logo@2x.png, git@host.org:path, or the user of a URL."""
    if text[start - 1 : start + 1] in (b"\\n", b"\\r", b"\\t"):  # its first letter belongs to an escape
        start += 1
    address, before = text[start:end].lower(), text[max(start - 3, 0) : start]
    is_other = address.startswith((b"@", b"git@")) or address.endswith(_FILE_ENDINGS) or before == b"://"
    return None if is_other else (start, end)


_LETTERS = r"A-Za-z0-9\x{C0}-\x{24F}"
CARD = Detector(
    rf"{START}(\d{{12,19}}|\d{{4}}(?:{_GAP}\d{{4}}){{2}}(?:{_GAP}\d{{1,4}}(?:{_GAP}\d{{3}})?)?"
    rf"|\d{{4}}{_GAP}\d{{6}}{_GAP}\d{{4,5}})\b",
    _card,
    hint=rf"{START}[2-6]\d{{3}}(?:{_GAP}?\d){{10,12}}\b|(?i:{CARD_WORDS})",
)
IBAN = Detector(
    rf"{START}([A-Za-z]{{2}}\d\d(?:[A-Za-z0-9]{{11,30}}"
    rf"|(?:{SPACE}[A-Za-z0-9]{{4}}){{2,7}}(?:{SPACE}[A-Za-z0-9]{{1,3}})?))\b",
    _iban,
)
US_SSN = Detector(
    rf"{START}(\d{{3}}{_GAP}\d\d{_GAP}\d{{4}}|\d{{9}})\b",
    _ssn,
    hint=rf"\d{{3}}-\d\d-\d{{4}}|(?i:{SSN_WORDS})",
)
EMAIL = Detector(rf"([{_LETTERS}._%+-]+@(?:[{_LETTERS}-]+\.)+[A-Za-z]{{2,}})\b", _email)
