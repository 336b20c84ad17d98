"""Notes, in the commit that changes a decision, that its messages are to be brought up to date."""

from gateway.approvals.decision import DecisionRecord
from gateway.base.clock import Clock
from gateway.settings.slack import Slack
from gateway.store.contract import Put, Schedule, Write

QUEUE = "slack"
OUTDATED = "slack-outdated"  # a table with the queue's keys. A new version is a further change
DEFAULT_CHANNEL, PERSON = "channel", "person"  # the places that are not a channel's id
# An update waits this long for the next change, so that a call that runs at once takes only one.
GATHER_SECONDS, RUNNING_SECONDS = 0.3, 3.0
KEPT_SECONDS = 7 * 86400.0


async def note_change(
    settings: Slack, clock: Clock, before: DecisionRecord | None, record: DecisionRecord
) -> list[Write]:
    """It reads nothing and checks no version, so it cannot hold a decision up."""
    places = {DEFAULT_CHANNEL if each in (None, settings.channel) else each for each in record.channels}
    places |= {PERSON for each in record.decision.deciders if each.confirmer}
    now, writes = clock.now(), list[Write]()
    delay = RUNNING_SECONDS if record.decision.status == "running" else GATHER_SECONDS if before else 0
    for key in (f"{record.decision.id} {place}" for place in places):
        writes.append(Put(OUTDATED, key, b"", None, now + KEPT_SECONDS, {"all": ""}))
        writes.append(Schedule(QUEUE, key, now + delay))
    return writes
