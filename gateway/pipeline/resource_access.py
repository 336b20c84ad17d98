"""Who may read a resource, and hear of its updates."""

from msgspec import Struct

from gateway.base.principal import Principal
from gateway.policy.current import CurrentPolicy
from gateway.policy.plan import Subject
from gateway.policy.rulebook import Rulebook
from gateway.policy.verdict import Verdict
from gateway.protocol.call import Notify
from gateway.protocol.endpoint import Endpoint
from gateway.protocol.fields import fields_of, read
from gateway.protocol.messages import Notification


def may_read(
    rulebook: Rulebook, principal: Principal, verdict: Verdict, shown_by: tuple[Subject, ...]
) -> bool:
    """Unless a rule decides, whoever may use a tool may read its page."""
    if verdict.effect == "allow" or verdict.rule is not None:
        return verdict.effect == "allow"
    return any(rulebook.plan(tool, principal).usable for tool in shown_by)


class AppPage(Struct, frozen=True):
    """Of an MCP App."""

    uri: str
    exposed: str
    tools: tuple[Subject, ...]


class ReadableUpdates(Struct, frozen=True):
    """Policy may change under a subscription, and an update may name a part of the resource that it denies.
    Those for one listener are equal, so an update that fits two of its subscriptions is still sent once."""

    policy: CurrentPolicy
    endpoint: Endpoint
    upstream: str
    principal: Principal
    notify: Notify
    page: AppPage | None

    def __call__(self, notification: Notification) -> None:
        if not self.endpoint.serves(self.upstream):  # since a reload
            return
        uri = read(notification.params.get("uri"), str)
        page = self.page if self.page and self.page.uri == uri else None
        if uri is None or self._may_hear_of(uri, page.tools if page else ()):
            params = notification.params | fields_of(uri=page.exposed if page else None)
            self.notify(Notification(notification.method, params))

    def _may_hear_of(self, uri: str, shown_by: tuple[Subject, ...]) -> bool:
        """`now` and `labels` count when the resource is read."""
        rulebook = self.policy.rulebook
        plan = rulebook.plan(Subject("resources", uri, self.upstream, listed=False), self.principal)
        return (plan.varies and plan.usable) or may_read(rulebook, self.principal, plan.verdict({}), shown_by)
