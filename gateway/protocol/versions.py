"""The protocol revisions, and the `_meta` keys that the stateless one reserves."""

from typing import Literal

Era = Literal["modern", "legacy"]

MODERN = "2026-07-28"
# Newest first. Revisions are dates, so they compare as strings.
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05", "2024-10-07")
SUPPORTED = (MODERN, *LEGACY)
NEWEST_LEGACY = LEGACY[0]
# What a request with no version is taken to speak (2025-11-25 transports, "Protocol Version Header").
UNSTATED = "2025-03-26"
LAST_WITH_BATCHES = "2025-03-26"
FIRST_TO_DECLARE_COMPLETIONS = "2025-03-26"
FIRST_WITH_TASKS = "2025-11-25"

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"
TASKS_EXTENSION = "io.modelcontextprotocol/tasks"

# These describe one hop, so they never pass from a client to an upstream as they came.
ENVELOPE_KEYS = (VERSION_KEY, CAPABILITIES_KEY, CLIENT_INFO_KEY, LOG_LEVEL_KEY)
