"""The tasks extension, which the SDK leaves to its users, and the tools that use it."""

import asyncio
import secrets
from datetime import UTC, datetime

from mcp.shared.exceptions import MCPError

from tests.servers.sdk.talk import form, text
from tests.servers.sdk.tools import tool

EXTENSION = "io.modelcontextprotocol/tasks"
JOBS = {}


def takes_tasks(talk):
    return talk.modern and EXTENSION in talk.capabilities.get("extensions", {})


def require_tasks(talk):
    if not takes_tasks(talk):
        required = {"requiredCapabilities": {"extensions": {EXTENSION: {}}}}
        raise MCPError(code=-32021, message="This needs the tasks extension", data=required)


class Job:
    def __init__(self, work):
        now = datetime.now(UTC).isoformat()
        self.state = {
            "taskId": secrets.token_hex(8),
            "status": "working",
            "createdAt": now,
            "lastUpdatedAt": now,
        }
        self.state |= {"ttlMs": 600_000, "pollIntervalMs": 50}
        self.questions, self.answers = {}, {}
        self.answered = asyncio.Event()
        self.running = asyncio.create_task(self.run(work))
        JOBS[self.state["taskId"]] = self

    def created(self):
        return {"resultType": "task", **self.state}

    async def run(self, work):
        try:
            self.state |= {"result": await work(self), "status": "completed"}
        except MCPError as error:
            self.state |= {"error": {"code": error.code, "message": error.message}, "status": "failed"}

    async def ask(self, **questions):
        self.questions = dict(questions)
        await self.answered.wait()
        return self.answers

    def handle(self, method, params):
        if method == "tasks/get":
            asking = self.questions and self.state["status"] == "working"
            return self.state | (
                {"status": "input_required", "inputRequests": self.questions} if asking else {}
            )
        if method == "tasks/cancel" and self.running.cancel():
            self.state["status"] = "cancelled"
        for key, answer in params.get("inputResponses", {}).items():
            if self.questions.pop(key, None):
                self.answers[key] = answer
                if not self.questions:
                    self.answered.set()
        return {}


async def task_method(talk):
    require_tasks(talk)
    if (job := JOBS.get(talk.params.get("taskId"))) is None:
        raise MCPError(code=-32602, message="No such task")
    return job.handle(talk.context.method, talk.params)


@tool(seconds="number", label="string")
async def slow_compute(talk, seconds=0, label=""):
    async def work(job):
        await asyncio.sleep(seconds)
        return text(f"Computed {label}".strip())

    return Job(work).created() if takes_tasks(talk) else await work(None)


@tool()
async def failing_job(talk):
    async def work(job):
        await asyncio.sleep(0.1)
        return text("The job failed.", isError=True)

    require_tasks(talk)
    return Job(work).created()


@tool()
async def protocol_error_job(talk):
    async def work(job):
        raise MCPError(code=-32603, message="The job crashed")

    require_tasks(talk)
    return Job(work).created()


@tool(filename="string")
async def confirm_delete(talk, filename="notes.txt"):
    async def work(job):
        answers = await job.ask(confirm=form(f"Delete {filename}?", confirm="boolean"))
        return text(f"{filename}: {answers['confirm'].get('action')}")

    require_tasks(talk)
    return Job(work).created()


@tool()
async def multi_input(talk):
    async def work(job):
        answers = await job.ask(name=form("Name?", name="string"), confirm=form("Sure?", confirm="boolean"))
        return text(f"Got {len(answers)} answers.")

    require_tasks(talk)
    return Job(work).created()


@tool("test_tool_with_task")
async def ask_then_work(talk):
    require_tasks(talk)
    (answer,) = await talk.ask(user_name=form("What is your name?", name="string"))

    async def work(job):
        return text(f"Hello, {answer['content']['name']}!")

    return Job(work).created()
