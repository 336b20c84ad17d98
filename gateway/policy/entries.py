"""What the entries of a policy file have in common."""

from collections.abc import Callable
from typing import Literal

from gateway.policy.conditions import Expression, compiled
from gateway.settings.document import Invalid

Category = Literal["tools", "resources", "prompts"]


def check_expression(
    source: str | None, key: str = "when", compile: Callable[[str], Expression] = compiled
) -> None:
    try:
        if source is not None:
            compile(source)
    except ValueError as error:
        raise Invalid(key, because=str(error)) from None


def check_name(name: str) -> None:
    if len(name) > 200 or not name.isprintable():
        raise Invalid("name", because="must be one line of at most 200 characters, none invisible")


def check_globs(*globs: tuple[str, ...]) -> None:
    if not any(globs):
        raise Invalid(because='needs tools, resources or prompts; write tools: ["*"] for every tool')


def check_tools(tools: tuple[str, ...]) -> None:
    if not tools:
        raise Invalid("tools", because='is empty; write ["*"] for every tool')
