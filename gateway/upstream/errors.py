"""How reaching an upstream fails, split by whether the request may have run.

Messages complete the sentence "The server ...". Callers may see them, so they hold no address.
"""

from collections.abc import Sequence
from typing import Self

from gateway.outbound.challenges import Challenge

NEEDS_OPERATOR = (
    "The request did not run. Trying again will not help until the gateway's operator has put this right, "
    "so tell the user."
)
CONNECT_AGAIN = "needs its account to be connected again"
WOULD_BE_REFUSED = "The request did not run, and would be refused again as it is. Tell the user."


class UpstreamError(Exception):
    def __init__(
        self, message: str, status: int | None = None, *, advice: str | None = None, detail: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status, if there was one
        self.advice = advice  # for a model, if the usual for its outcome code does not fit
        self.said = ""  # the message of a JSON-RPC error that came with that status
        self.retry_after = 0.0  # the seconds that the server asked for
        self.speaks_sse = False  # it announced an endpoint, as only a server on HTTP+SSE does
        self.challenge: Challenge | None = None  # what it asked for with a 401 or 403
        self.needs_connection = False  # someone has to connect an account, or connect it again
        # Only admins see these two, masked.
        self.detail = detail  # a sentence, which may hold an address or the server's own words
        self.output: Sequence[str] = ()  # a child's last lines

    def like(self, cause: "UpstreamError") -> Self:
        """Takes on all that `cause` has besides its message."""
        vars(self).update(vars(cause))
        return self

    @property
    def explanation(self) -> str:
        """For an admin. It is not masked."""
        return f"The server {self}. {self.detail}" if self.detail else f"The server {self}"


class OutcomeUnknown(UpstreamError):
    """The request may have run, so it is never sent again."""


class TimedOut(OutcomeUnknown):
    """The server took longer than the upstream's `timeout`."""


class Unavailable(UpstreamError):
    """The request certainly did not run."""


class Declined(Unavailable):
    """The server is up and turned the request down, as one of another era would."""


class SessionLost(Unavailable):
    """The session or process is gone. A new one can take the request."""


class Redefined(Unavailable):
    """The process defines the tool otherwise than the list that its call was judged by."""


def connection_needed(message: str = "needs a connected account", status: int | None = None) -> Unavailable:
    error = Unavailable(message, status)
    error.needs_connection = True
    return error
