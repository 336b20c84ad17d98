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
        str | None,
        typer.Argument(help="<upstream>__<original name> of a tool or prompt, or a resource's URI."),
    ] = None,
    event: Annotated[str | None, typer.Option(help="The id of a recorded call, in place of a name.")] = None,
    args: Annotated[str | None, typer.Option(help="The arguments, as a JSON object.")] = None,
    file: Annotated[
        list[Path] | None, typer.Option("--file", "-f", help="A policy file, instead of --config's.")
    ] = None,
    prompt: Annotated[bool, typer.Option("--prompt", help="The name is a prompt's.")] = False,
    principal: Annotated[
        str | None, typer.Option(help="The caller's id. Its owner, groups and roles are looked up.")
    ] = None,
    owner: Annotated[str | None, typer.Option(help="Makes the caller this user's agent.")] = None,
    group: Annotated[list[str] | None, typer.Option(help="In place of its own. Repeat for several.")] = None,
    role: Annotated[list[str] | None, typer.Option(help="In place of its own. Repeat for more.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="The tool has this annotation.")] = False,
    destructive: Annotated[
        bool | None, typer.Option(help="The tool's annotation.", show_default="as its server lists it")
    ] = None,
    now: Annotated[str | None, typer.Option(help="Such as 2026-01-31T09:00:00Z.", show_default="now")] = None,
    label: Annotated[
        list[str] | None, typer.Option(help="One that the caller has. Repeat for several.")
    ] = None,
    used: Annotated[list[str] | None, typer.Option(help="<budget>=<amount> that is spent already.")] = None,
    result: Annotated[str | None, typer.Option(help="The text of a sample result, for the guards.")] = None,
    default: DefaultOption = None,
    config: MaybeConfig = None,
    url: Url = None,
    key: Key = None,
    json: Json = False,
) -> None:
    """Show which rule decides a call, and why the earlier ones do not.

    The rules always come from files. With a configuration, it contacts the tool's server for its annotations.
    Keys and recorded calls come from the store of --config, or with --key from the running gateway."""
    from gateway.cli.actions.explain import Described, run_explain

    who = {"id": principal, "owner": owner, "groups": group, "roles": role}
    hints = {"read_only": read_only or None, "destructive": destructive}
    given = {field: value for field, value in hints.items() if value is not None}
    call = Described(
        name,
        prompt,
        args,
        {field: value for field, value in who.items() if value},
        given,
        event,
        now,
        label,
        used,
        result,
    )
    access = GatewayAccess(config, url, key, on_store=True)
    run_explain(call, file, default, access, json)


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
    from gateway.cli.actions.replay import run_replay

    run_replay(files, default, GatewayAccess(config, url, key, on_store=True), since, json)
