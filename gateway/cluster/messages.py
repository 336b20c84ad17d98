"""What gateway processes say to each other."""

from msgspec import Struct


class Blob(Struct, frozen=True, array_like=True):
    """Stands for a large body, which its receiver fetches piece by piece."""

    id: str
    size: int


Body = bytes | Blob


class _Message(Struct, array_like=True, tag=True):
    pass


class Beat(_Message):
    leaving: bool


class Note(_Message):
    topic: str
    body: Body


class Begin(_Message):
    id: str
    topic: str
    body: Body
    principal: str  # whose share of memory it takes


class Item(_Message):
    id: str
    body: Body


class End(_Message):
    id: str
    body: Body | None  # None: there will be no answer


class Cancel(_Message):
    id: str


class Compare(_Message):
    awaiting: list[str]
    serving: list[str]


class Fetch(_Message):
    blob: str
    offset: int


class Piece(_Message):
    blob: str
    offset: int
    data: bytes  # empty if the blob is no longer offered


Message = Beat | Note | Begin | Item | End | Cancel | Compare | Fetch | Piece
