"""Brings notifications from outside any call to the clients that are listening for them."""

from collections.abc import Callable

from gateway.protocol.call import Caller, Notify
from gateway.protocol.messages import Notification
from gateway.upstream.notifier import Notice


class Changes:
    def __init__(self) -> None:
        self._listeners: dict[str, dict[object, tuple[Caller, Notify]]] = {}  # by principal
        self.on_tools_changed: list[Callable[[], None]] = []

    def listen(self, caller: Caller, notify: Notify) -> Callable[[], None]:
        """Returns the function that stops it."""
        principal, token = caller.principal.id, object()

        def stop() -> None:
            del self._listeners[principal][token]
            if not self._listeners[principal]:
                del self._listeners[principal]

        self._listeners.setdefault(principal, {})[token] = caller, notify
        return stop

    def announce(self, notice: Notice) -> None:
        if notice.notification.method == "notifications/tools/list_changed":
            self.tools_changed()
        for principal in [notice.principal] if notice.principal is not None else list(self._listeners):
            for caller, notify in list(self._listeners.get(principal, {}).values()):
                in_scope = notice.upstream is None or caller.scope in (None, notice.upstream)
                if in_scope and notice.session in (None, caller.session):
                    notify(notice.notification)

    def tools_changed(self) -> None:
        """By itself, for a change that no client is told of."""
        for listener in self.on_tools_changed:
            listener()

    def list_changed(self, feature: str, upstream: str | None = "") -> None:
        """For a change of the gateway's own making. The clients of /mcp hear it, and those of
        `upstream`'s endpoint, or with None those of every endpoint."""
        self.announce(Notice(upstream, Notification(f"notifications/{feature}/list_changed")))
