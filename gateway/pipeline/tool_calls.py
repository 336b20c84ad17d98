"""Where every `tools/call` begins and ends: its name is resolved, its steps run, and its event is stored."""

from gateway.activity.events import Outcome
from gateway.activity.journal import MAX_GROUP_BYTES
from gateway.activity.outcomes import Failure, failure_of, outcome_of
from gateway.activity.recorder import CallRecord, Recorder
from gateway.base.errors import RequestError
from gateway.catalog.builtin import error_result
from gateway.catalog.connect_tool import connect_tool
from gateway.catalog.fixed_arguments import with_fixed_arguments
from gateway.catalog.lists import Catalog
from gateway.catalog.search.call import unwrapped
from gateway.catalog.target import Target
from gateway.pipeline.call import ToolCall
from gateway.pipeline.chain import Pipeline
from gateway.pipeline.content import ContentFilters
from gateway.pipeline.steps.shadow import shadows_of
from gateway.policy.current import CurrentPolicy
from gateway.protocol.call import Call, Result, refusal_result, require_plain_keys
from gateway.protocol.errors import INVALID_PARAMS, Denied, Refusal, RpcError
from gateway.protocol.fields import is_object, require
from gateway.protocol.headers import check_param_headers
from gateway.upstream.lists.listing import TOOLS


class ToolCalls:
    def __init__(
        self,
        catalog: Catalog,
        policy: CurrentPolicy,
        content: ContentFilters,
        pipeline: Pipeline,
        recorder: Recorder,
    ) -> None:
        self._catalog = catalog
        self._policy = policy
        self._content = content
        self._pipeline = pipeline
        self._recorder = recorder

    async def call(self, request: Call) -> Result:
        """However the steps end, one event is stored before the caller hears of it.
        A refusal that the caller's person may be asked to put right is raised, for ConnectRequests."""
        if not self._recorder.has_room(request):
            return refusal_result(
                Refusal("upstream_unavailable", "The gateway cannot record calls right now")
            )
        record, raised = self._record_of(request), None
        try:
            result = await self._pipeline.run(await self._resolve(request, record))
            outcome = outcome_of(result)
        except Refusal as refusal:
            result, outcome = refusal_result(refusal), outcome_of(refusal)
            record.failure = failure_of(refusal)
            if refusal.code == "connection_required" and request.caller.capabilities.url:
                raised = refusal
        except RequestError as error:
            result, outcome = error_result(error), "tool_error"
            record.failure = failure_of(error)
        except BaseException as error:
            if record.event is None:
                record.failure = failure_of(error)
                stored = self._recorder.record(record, outcome_of(error))
                # A cancelled call has nobody left to answer, but a large one must keep its share of memory.
                if isinstance(error, Exception) or request.size > MAX_GROUP_BYTES:
                    await stored
            raise
        if record.event is None:
            await self._recorder.record(record, outcome, result)
        if raised is not None:
            raise raised
        return result

    async def turned_away(self, requests: list[Call], outcome: Outcome, error: Exception) -> None:
        """Record calls that a frontend refused before they got here, unless they come as a flood."""
        recorded = filter(self._recorder.keeps_up_with, requests)
        records = (self._record_of(unwrapped(request), failure_of(error)) for request in recorded)
        for stored in [self._recorder.record(record, outcome) for record in records]:
            await stored

    def _record_of(self, request: Call, failure: Failure | None = None) -> CallRecord:
        """A name that leads nowhere may have been meant for a tool whose arguments are guarded."""
        return CallRecord(
            request, failure=failure, withholds_arguments=self._policy.rulebook.guards_arguments
        )

    async def _resolve(self, request: Call, record: CallRecord) -> ToolCall:
        """It is no step itself, since the plan that it finds is what chooses the steps."""
        name, caller = require(request.params, "name", str), request.caller
        tool = self._catalog.builtins.find(caller, name) or await self._catalog.find(TOOLS, caller, name)
        if request.only_connects and isinstance(tool, Target) and tool.status == "callable":
            tool = Target(TOOLS, tool.upstream, tool.name, status="connected")
        plan = tool.plan(rulebook := self._policy.rulebook, caller.principal)
        subject = plan.subject
        record.upstream, record.tool = subject.upstream, subject.name
        record.hints, record.listed = subject.hints, subject.listed
        record.withholds_arguments = bool(plan.argument_guards)
        if isinstance(tool, Target) and tool.status != "callable":
            async with self._content.errors(caller, subject):
                await tool.require_callable(name, rulebook, caller)
            tool = connect_tool(tool.upstream.name)
            plan = tool.plan(rulebook, caller.principal)
        if not plan.usable:
            record.rule = plan.barred_by
            record.shadow = await shadows_of(plan, request.arguments, None) if plan.has_shadow else ()
            raise Denied(INVALID_PARAMS, TOOLS.unknown(name))
        if request.was_wrapped and isinstance(tool, Target) and tool.entry and not tool.entry.for_models:
            raise Denied(INVALID_PARAMS, TOOLS.unknown(name))
        require_plain_keys(request.params)
        if not is_object(request.arguments):
            raise RpcError(INVALID_PARAMS, "The parameter 'arguments' must be an object")
        if request.mirrored is not None and isinstance(tool, Target) and (traits := tool.traits):
            check_param_headers(traits.mirrored, request.params, request.mirrored)
        if isinstance(tool, Target) and tool.fixed:
            request = record.call = with_fixed_arguments(request, tool)
        return ToolCall(request, tool, plan, record)
