"""A task in its two shapes: the modern extension's, and that of revision 2025-11-25."""

from gateway.protocol.fields import Fields, opened, raw, read, without

TASK_METHODS = ("tasks/get", "tasks/update", "tasks/cancel")
TERMINAL = frozenset({"completed", "failed", "cancelled"})
_MODERN_NAMES = {"ttl": "ttlMs", "pollInterval": "pollIntervalMs"}
_LEGACY_NAMES = {modern: legacy for legacy, modern in _MODERN_NAMES.items()}


def status_of(task: Fields) -> str | None:
    return read(task.get("status"), str)


def modern_task(task: Fields) -> Fields:
    """The task's state alone. A legacy server gives its result and its questions separately."""
    return {"ttlMs": raw(None)} | {_MODERN_NAMES.get(key, key): value for key, value in task.items()}


def legacy_task(task: Fields) -> Fields:
    state = without(task, "result", "error", "inputRequests", "_meta")
    # A tool that reports an error has completed, in modern terms, and failed in legacy ones.
    if read(opened(task.get("result")).get("isError"), bool):
        state["status"] = raw("failed")
    return {"ttl": raw(None)} | {_LEGACY_NAMES.get(key, key): value for key, value in state.items()}
