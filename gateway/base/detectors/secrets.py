"""Keys, tokens and passwords: by a vendor's prefix, or by what stands before them."""

import re
import string

from gateway.base.detectors.detector import START, Detector, Span
from gateway.base.detectors.vendors import PREFIXED

MAX_KEY_BYTES, MAX_GAP_BYTES = 65_536, 200  # of a private key, and between two of its lines
SECRET_WORDS = (
    r"passw(?:or)?d|passphrase|secret|token"
    r"|(?:api|access|private|secret|account|auth|signing|encryption|master)[_-]?key"
)

_NAMES = rf"(?i:{SECRET_WORDS}|pwd|_pass)"
_SPOKEN = rf"{SECRET_WORDS}|api key|access key"
_KEY_START = r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----"
_QUOTED = r"""\\+"([^"\\\n]+)|"((?:[^"\\\n]|\\[^nr\n])+)|\\*'([^'\\\n]+)|`([^`\n]+)"""
_UNQUOTED = r"""([^\s"'`&,;\\=:][^\s"'`&,;\\]*)"""
# These signs end a value only if another setting follows, as in a query or a connection string.
_REST_OF_VALUE = re.compile(rb"""(?:[&,;](?![\w .-]+[=:])[^\s"'`&,;\\]+)+""")
_PASSPHRASE = re.compile(rb"(?!.*[Pp]ass)[a-z0-9][\w -]+")  # unlike a prompt's sentence
_CALL = re.compile(rb"^[a-z_.]+[(\[]|^/")  # all that counts as code in an environment file
_TOKEN = r"[\w.~+/=-]"
_WORDS = re.compile(rb"(?:[a-z]{1,19}\d{0,3}[-_]+)+(?:[a-z]{0,19}\d{0,3})")
_BASE64_RUN = re.compile(rb"[A-Za-z0-9+/]{20,}=*")
# ${VAR}, <your key>, ****, and the words that stand for a secret in samples and schemas.
_PLACEHOLDER = re.compile(
    rb"(?i)^(?:\$[({]|\$[a-z_]+\d?$|[{<\[(*]|%[(a-z]|#\{|\.\.\.|x{4}|your[ _-])"
    rb"|\$\{|\{\{|\*\*\*|\.\.\.$|\xe2\x80\xa6"
    rb"|^(?:none|null|true|false|undefined|required|optional|string\??|redacted|pass|pwd|secret|token|user)$"
    rb"|^passw\w*[a-z]$"
)
# A call, an attribute, a bare name, the name of a type, or a path.
_CODE = re.compile(
    rb"[(\[{<]|^[A-Za-z_]\w*(?:(?:\.|::|->)[A-Za-z_]\w*)+\W*$|^[A-Za-z_-]+\W*$"
    rb"|^[A-Z]\w+(?:Key|Types?|Token)\W*$|^/"
)
_SIGNS, _NAME_CHARACTERS = b"\\\"'` \t\r\n=:>", f"{string.ascii_letters}{string.digits}_-".encode()
_IS_PASSWORD = re.compile(rb"(?i)(?:passw(?:or)?d|passphrase|pass|pwd)$")
# A model has to hand these back, and they unlock nothing.
_IS_CURSOR = re.compile(
    rb"(?i)(?:page|paging|pagination|next|prev|previous|continuation|continue|sync|skip|delta|resume|progress"
    rb"|idempotency|request|cursor)[_-]?token$"
)


def _is_random(value: bytes) -> bool:
    """Unlike words, it has digits among its letters, or changes case all the time."""
    if _WORDS.fullmatch(value.lower()) and (value.islower() or value.isupper()):
        return False
    changes = len(re.findall(rb"[a-z][A-Z]", value))
    return bool(re.search(rb"\d", value) and re.search(rb"[A-Za-z]", value)) or changes * 5 > len(value)


def _prefixed(text: bytes, start: int, end: int) -> Span | None:
    """Not pk_order_lines_by_customer."""
    return None if _WORDS.fullmatch(text, start, min(end, start + 200)) else (start, end)


def _private_key(text: bytes, start: int, end: int) -> Span | None:
    """Up to its last line, or else as far as its base64 goes. Code and listings put other text between."""
    reached = start
    for run in _BASE64_RUN.finditer(text, start, min(end, start + MAX_KEY_BYTES)):
        if run.start() - reached > MAX_GAP_BYTES:
            break
        reached = run.end()
    if reached == start:
        return None
    if (last := text.find(b"-----END ", reached, reached + MAX_GAP_BYTES)) < 0:
        return start, reached
    return start, max(text.find(b"-----", last + 5, last + 60), last) + 5


def _credential(text: bytes, start: int, end: int) -> Span | None:
    value = text[start : min(end, start + 200)]
    return (start, end) if len(value) >= 12 and _is_random(value) and not _PLACEHOLDER.search(value) else None


def _password_in_url(text: bytes, start: int, end: int) -> Span | None:
    """It ends at the URL's last @, and the URL at a quote."""
    if (quote := text.find(b'"', start, end)) >= 0:
        end = text.rfind(b"@", start, quote)
    return None if end <= start or _PLACEHOLDER.search(text[start : min(end, start + 200)]) else (start, end)


def _assigned(text: bytes, start: int, end: int) -> Span | None:
    """Source code is full of `token = next_token()`, so the value has to look like a secret too."""
    ahead = (before := text[max(start - 80, 0) : start]).rstrip(_SIGNS)
    name, sign = ahead[len(ahead.rstrip(_NAME_CHARACTERS)) :], before[len(ahead) :]
    is_quoted = sign.endswith((b'"', b"'", b"`")) or sign == b">"
    if not is_quoted and (rest := _REST_OF_VALUE.match(text, end, end + 200)):
        end = rest.end()
    value = text[start : min(end, start + 200)]
    if len(value) < 6 or sign == b"::" or _PLACEHOLDER.search(value) or _IS_CURSOR.search(name):
        return None
    is_variable = name.isupper() and sign == b"="  # as in an environment file
    if not is_quoted and (b"==" in sign or (_CALL if is_variable else _CODE).search(value)):
        return None
    if _IS_PASSWORD.search(name):
        return None if b" " in value and not _PASSPHRASE.fullmatch(value) else (start, end)
    return None if b" " in value or b"://" in value else _credential(text, start, end)


def _spoken(text: bytes, start: int, end: int) -> Span | None:
    value = text[start : min(end, start + 200)]
    is_secret = len(value) >= 8 and _is_random(value) and not _PLACEHOLDER.search(value)
    return (start, end) if is_secret and not value.startswith((b"/", b"~/", b"./", b"-")) else None


SECRETS = (
    Detector(f"{START}({PREFIXED})", _prefixed),
    Detector(rf"({_KEY_START}(?:[^-]|-[^-])*)", _private_key, hint=_KEY_START),
    Detector(rf"{START}(?i:bearer)\s+({_TOKEN}{{8,}})", _credential, hint="(?i:bearer)"),
    Detector(
        rf"{START}Basic\s+({_TOKEN}{{3,}}[0-9=A-Z]{_TOKEN}{{2,}}|{_TOKEN}{{7,}}=)", _credential, hint="Basic"
    ),
    Detector(r"://[^\s/:@]*:([^\s/]+)@", _password_in_url),
    Detector(
        rf"{_NAMES}\\*[\"']?\s*[=:]+>?(?:\r?\n|[ \t]*)(?:{_QUOTED}|{_UNQUOTED})", _assigned, hint=_NAMES
    ),
    Detector(rf"<[\w:.-]*{_NAMES}>([^<\n]+)</", _assigned),
)
# With no sign between name and value, only the check tells these from any sentence.
SPOKEN_SECRETS = (
    Detector(
        rf"(?:(?i:(?:{_SPOKEN})(?:(?: is| was):?)?|--[\w-]*(?:{SECRET_WORDS})) +\\*[\"'`]?"
        rf"|(?:PASSWORD|(?i:identified by)) +')([^\s\"'`\\<]*[^\s\"'`\\<.,;])",
        _spoken,
        hint=rf"(?i:{_SPOKEN}|identified by)",
    ),
)
