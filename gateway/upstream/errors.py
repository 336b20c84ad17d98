"""How reaching an upstream fails, split by whether the request may have run.

Messages complete the sentence "The server ...". Callers may see them, so they hold no address.
"""


class UpstreamError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status, if there was one


class OutcomeUnknown(UpstreamError):
    """The request may have run, so it is never sent again."""


class Unavailable(UpstreamError):
    """The request certainly did not run."""


class Declined(Unavailable):
    """The server is up and turned the request down, as one of another era would."""


class SessionLost(Unavailable):
    """The session or process is gone. A new one can take the request."""
