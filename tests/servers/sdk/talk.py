"""Lets a tool be written once, and ask its client things in the way of either era."""

import hmac
import json

import anyio
import mcp_types as types
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata

QUESTIONS = {
    "elicitation/create": ("elicitation", types.ElicitRequest, types.ElicitResult),
    "sampling/createMessage": ("sampling", types.CreateMessageRequest, types.CreateMessageResult),
    "roots/list": ("roots", types.ListRootsRequest, types.ListRootsResult),
}
ROOTS = {"method": "roots/list"}


def text(words, **extra):
    return {"content": [{"type": "text", "text": words}], **extra}


def form(message, **properties):
    fields = {name: {"type": kind} if isinstance(kind, str) else kind for name, kind in properties.items()}
    schema = {"type": "object", "properties": fields}
    return {"method": "elicitation/create", "params": {"message": message, "requestedSchema": schema}}


def sample(prompt):
    messages = [{"role": "user", "content": {"type": "text", "text": prompt}}]
    return {"method": "sampling/createMessage", "params": {"messages": messages, "maxTokens": 100}}


def plain(model):
    return model.model_dump(by_alias=True, mode="json", exclude_none=True)


def signed(body):
    return f"{hmac.digest(b'fixture', body.encode(), 'sha256').hex()}.{body}"


class InputNeeded(Exception):
    """Ends a modern round. On the retry the tool runs again from the top, with the answers so far."""


class Talk:
    def __init__(self, context):
        self.context = context
        self.session = context.session
        self.modern = context.protocol_version >= "2026"
        self.params = dict(context.params or {})
        self.capabilities = plain(self.session.client_capabilities or types.ClientCapabilities())
        state = self.params.get("requestState") or signed("{}")
        body = state.partition(".")[2]
        if state != signed(body):
            raise MCPError(code=types.INVALID_PARAMS, message="The requestState was tampered with")
        self.answers = json.loads(body) | (self.params.get("inputResponses") or {})

    async def progress(self, done, total):
        await self.session.report_progress(done, total)

    async def log(self, level, data):
        await self.session.send_log_message(level, data, related_request_id=self.context.request_id)

    async def ask(self, **questions):
        """The answers, in the order of the questions."""
        if not self.modern:
            async with anyio.create_task_group() as group:
                failures = []
                for key, question in questions.items():
                    group.start_soon(self._ask_now, key, question, failures)
            if failures:
                raise failures[0]
        unanswered = {key: question for key, question in questions.items() if key not in self.answers}
        if lacking := {QUESTIONS[q["method"]][0] for q in unanswered.values()} - self.capabilities.keys():
            required = {"requiredCapabilities": {name: {} for name in lacking}}
            raise MCPError(code=-32021, message="A client capability is missing", data=required)
        if unanswered:
            state = signed(json.dumps(self.answers))
            raise InputNeeded(
                {"resultType": "input_required", "inputRequests": unanswered, "requestState": state}
            )
        return [self.answers[key] for key in questions]

    async def _ask_now(self, key, question, failures):
        _, request, result = QUESTIONS[question["method"]]
        related = ServerMessageMetadata(related_request_id=self.context.request_id)
        try:
            answer = await self.session.send_request(
                request.model_validate(question), result, metadata=related
            )
            self.answers[key] = plain(answer)
        except MCPError as error:
            failures.append(error)

    async def run(self, function, *arguments, **named):
        try:
            return {"resultType": "complete"} | await function(self, *arguments, **named)
        except InputNeeded as needed:
            return needed.args[0]
