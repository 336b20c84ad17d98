"""One message on its way through its guards. There is no I/O here."""

from typing import Literal

from msgspec import Raw, Struct

from gateway.activity.events import Finding
from gateway.guards.cutting import cut_to
from gateway.guards.masking import Masker, finder_for
from gateway.guards.messages import content_of, kind_of, rewritten
from gateway.policy.guard_model import Check, Guard
from gateway.protocol.fields import Fields, encode, is_object, opened, raw, size_of, without

# A replacement that lacked one of these would be no valid message.
_ESSENTIAL = ("content", "contents", "messages", "message", "completion", "inputRequests", "requestedSchema")
MAX_REASON = 1000  # characters
_TRUE = raw(True)


class Answer(Struct, frozen=True):
    """Of a guard's service."""

    action: Literal["allow", "block", "replace"]
    reason: str | None = None
    arguments: Raw = Raw(b"null")
    result: Raw = Raw(b"null")


class Block(Struct, frozen=True):
    guard: str
    why: str  # in the gateway's own words
    said: str | None = None  # by a service, which may quote what it found
    is_for_size: bool = False
    is_masked: bool = False  # what led to it has been masked in the content


class Inspection:
    """Arguments are given as {"arguments": ...}."""

    def __init__(self, check: Check, fields: Fields) -> None:
        self.check = check
        self.fields = fields
        self.findings: list[Finding] = []
        self.block: Block | None = None

    def is_clear_at_a_glance(self, guard: Guard) -> bool:
        if guard.max_bytes is not None:
            return size_of(self.fields) <= guard.max_bytes
        return not finder_for(guard.find, guard.patterns).may_match(encode(self.fields))

    def apply(self, guard: Guard) -> None:
        """One that needs no service."""
        try:
            if guard.max_bytes is None:
                self._mask(guard)
            elif (size := size_of(self.fields)) > guard.max_bytes:
                self._cut(guard, size, guard.max_bytes)
        except RecursionError:
            self.fail(guard, "it is nested too deeply")
        except ValueError as error:
            self.fail(guard, str(error) if type(error) is ValueError else "it is not valid JSON")

    def take(self, guard: Guard, answer: Answer) -> bool:
        """True if the content was replaced."""
        if answer.action == "allow":
            return False
        if answer.action == "block" or guard.action != "mask":
            said = answer.reason and answer.reason[:MAX_REASON]
            self._stop(guard, {"service": 1}, Block(guard.name, "its service objects to it", said))
            return False
        if (replaced := self._replaced(answer)) is None:
            self.fail(guard, "its service gave no usable replacement")
            return False
        self.fields = replaced
        self._note(guard, "replace", {"service": 1})
        return True

    def fail(self, guard: Guard, why: str) -> None:
        if guard.on_error == "allow":
            self._note(guard, "flag", {"error": 1})
        else:
            self._stop(guard, {"error": 1}, Block(guard.name, f"it could not be inspected, since {why}"))

    def refuse_change(self, why: str) -> None:
        """For content that is of use only as it was."""
        changers = [each.guard for each in self.findings if each.action in ("mask", "replace")]
        self.block = self.block or (Block(changers[0], why) if changers else None)

    def _mask(self, guard: Guard) -> None:
        masker = Masker(finder_for(guard.find, guard.patterns))
        masked, finds = rewritten(self.fields, masker), masker.finds
        if guard.action != "flag" and masked != self.fields:
            self.fields = masked
        if finds and guard.action == "mask":
            self._note(guard, "mask", dict(finds))
        elif finds:
            counted = ", ".join(f"{count} of '{kind}'" for kind, count in finds.items())
            self._stop(guard, dict(finds), Block(guard.name, f"it found {counted}", is_masked=True))

    def _cut(self, guard: Guard, size: int, max_bytes: int) -> None:
        """Arguments are never cut, since that would be another call."""
        may_cut = guard.action == "mask" and self.check == "results"
        if may_cut and (cut := cut_to(self.fields, max_bytes)) is not None:
            self.fields = cut
            self._note(guard, "cut", {"max_bytes": 1})
        else:
            why = f"{size:,} bytes are more than its limit of {max_bytes:,}"
            self._stop(
                guard,
                {"max_bytes": 1},
                Block(guard.name, why + ", and cannot be cut" * may_cut, is_for_size=True),
            )

    def _replaced(self, answer: Answer) -> Fields | None:
        """A service changes no id or state, and cannot make a success of an error."""
        if self.check == "arguments":
            return {"arguments": answer.arguments} if is_object(answer.arguments) else None
        old, given = content_of(self.fields), opened(answer.result)
        new = content_of(given)
        if not new or any(
            key not in new or kind_of(new[key]) != kind_of(old[key]) for key in _ESSENTIAL if key in old
        ):
            return None
        failed = {"isError": _TRUE} if given.get("isError") == _TRUE else {}
        return new | without(self.fields, *old) | failed

    def _stop(self, guard: Guard, finds: dict[str, int], block: Block) -> None:
        self._note(guard, "flag" if guard.action == "flag" else "block", finds)
        self.block = None if guard.action == "flag" else block

    def _note(self, guard: Guard, action: str, finds: dict[str, int]) -> None:
        self.findings.append(Finding(guard.name, self.check, action, finds))
