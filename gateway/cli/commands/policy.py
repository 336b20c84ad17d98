"""`mcp-gateway policy`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.access import GatewayAccess
from gateway.cli.commands.options import Json, Key, MaybeConfig, Url

app = typer.Typer(no_args_is_help=True, help="Test policy files, and see what they make of calls.")


class Default(StrEnum):
    ALLOW = "allow"
    DENY = "deny"


Files = Annotated[
    list[Path] | None, typer.Argument(help="Policy files, in order.", show_default="those of --config")
]
DefaultOption = Annotated[
    Default | None,
    typer.Option(
        case_sensitive=False, help="For what no rule matches.", show_default="that of --config, or allow"
    ),
]


@app.command()
def test(
    files: Files = None, default: DefaultOption = None, config: MaybeConfig = None, json: Json = False
) -> None:
    """Run the files' own `tests:`, and exit with 1 if any fails.

    Each named file is tested by itself, and those of --config together."""
    from gateway.cli.actions.policy import run_tests

    run_tests(files, default, config, json)


@app.command()
def explain(
    name: Annotated[
        str, typer.Argument(help="<upstream>__<original name> of a tool or prompt, or a resource's URI.")
    ],
    args: Annotated[str, typer.Option(help="The arguments, as a JSON object.")] = "{}",
    file: Annotated[
        list[Path] | None, typer.Option("--file", "-f", help="A policy file, instead of --config's.")
    ] = None,
    prompt: Annotated[bool, typer.Option("--prompt", help="The name is a prompt's.")] = False,
    principal: Annotated[str, typer.Option(help="The caller's id.")] = "someone",
    owner: Annotated[str | None, typer.Option(help="Makes the caller this user's agent.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="Repeat for several.")] = None,
    role: Annotated[list[str] | None, typer.Option(help="Repeat for both.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="The tool has this annotation.")] = False,
    destructive: Annotated[bool, typer.Option(help="The tool's annotation.")] = True,
    default: DefaultOption = None,
    config: MaybeConfig = None,
    json: Json = False,
) -> None:
    """Show which rule decides a call, and why the earlier ones do not."""
    from gateway.cli.actions.policy import run_explain

    who = {
        "id": principal,
        "kind": "agent" if owner else "user",
        "owner": owner,
        "groups": group or [],
        "roles": role or [],
    }
    category = "prompt" if prompt else "resource" if ":" in name.partition("__")[0] else "tool"
    described = {category: name, "principal": who, "read_only": read_only, "destructive": destructive}
    run_explain(file, default, config, described, args, json)


@app.command()
def replay(
    files: Annotated[list[Path], typer.Argument(help="The candidate policy's files, in order.")],
    since: Annotated[str | None, typer.Option(help="A time, or a duration such as 7d.")] = None,
    default: DefaultOption = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show what a candidate policy would have changed over the recorded activity.

    Reads activity from the running gateway with --key, and otherwise from the store of --config."""
    from gateway.cli.actions.policy import run_replay

    run_replay(files, default, GatewayAccess(config, url, key, on_store=True), since, json)
