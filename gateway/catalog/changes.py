"""Brings notifications from outside any call to the clients that are listening for them."""

from collections.abc import Callable

from gateway.base.signals import Signal
from gateway.protocol.call import Caller, Notify
from gateway.protocol.messages import Notification
from gateway.upstream.notifier import Notice

_BUILTINS = ""  # in place of an upstream's name


class Changes:
    def __init__(self) -> None:
        self._listeners: dict[str, dict[object, tuple[Caller, Notify]]] = {}  # by principal
        self.tools_changed: Signal[[]] = Signal()  # also when no client is told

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
            self.tools_changed.send()
        for principal in [notice.principal] if notice.principal is not None else list(self._listeners):
            for caller, notify in list(self._listeners.get(principal, {}).values()):
                endpoint, upstream = caller.endpoint, notice.upstream
                served = upstream is None or (
                    endpoint.builtins if upstream == _BUILTINS else endpoint.serves(upstream)
                )
                is_theirs = notice.holder in (None, caller.principal.charged_to)
                if served and is_theirs and notice.session in (None, caller.session):
                    notify(notice.notification)

    def builtins_changed(self) -> None:
        self.announce(Notice(_BUILTINS, Notification("notifications/tools/list_changed")))
