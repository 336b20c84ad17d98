"""Why a feature turns a request down. HTTP, tools and commands each have their own way to say so."""


class RequestError(Exception):
    """`code` is stable, and the message is for people."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class InvalidRequest(RequestError):
    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(code, message)


class Forbidden(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__("forbidden", message)


class NotFound(RequestError):
    """Also for what exists and is not the caller's to see."""

    def __init__(self, message: str) -> None:
        super().__init__("not_found", message)


class WrongState(RequestError):
    """The request is sound, but does not fit the way things are now."""


class Busy(RequestError):
    """The same request may work shortly."""


def not_found(what: str) -> NotFound:
    return NotFound(f"There is no {what} with that id")
