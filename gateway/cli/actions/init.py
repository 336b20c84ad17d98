"""What `mcp-gateway init` does."""

import asyncio
import io
import os
import shlex
import sys
import textwrap
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from gateway.base.escaping import visible
from gateway.cli.access import DEFAULT_CONFIG
from gateway.cli.actions.sign_in_probe import sign_in_needs
from gateway.cli.actions.trial import held_tools, trial_gateway, until_all_known
from gateway.cli.files import reporting
from gateway.cli.mcp_clients.importer import BRIDGE_NOTE, Found, Importer
from gateway.cli.output import print_json, print_rows
from gateway.settings.document import ConfigError
from gateway.settings.loader import load_settings
from gateway.settings.model import Settings

_STARTER = files("gateway.cli.actions") / "starter"
_EXAMPLES = """\
  shop: # a demo; replace it with your own
    command: mcp-gateway
    args: [demo, shop]
    pin: enforce
  # billing:
  #   url: https://billing.example.com/mcp
  #   headers: {Authorization: "Bearer ${BILLING_TOKEN}"}
  #   pin: enforce
"""


def run_init(
    config: Path, sources: list[Path], with_policy: bool, force: bool, as_json: bool, offline: bool = False
) -> None:
    importer = Importer()
    with reporting(config):
        for source in sources:
            importer.read(source)
        servers = list(importer.servers.values())
        if sources and not servers:
            raise ConfigError(visible(f"no server could be imported: {'; '.join(importer.notes)}"))
        contents = {config: _configuration(servers, with_policy)}
        if with_policy:
            if config.name == "policy.yaml":
                raise ConfigError("policy.yaml is for the policy; give the configuration another name")
            contents[config.with_name("policy.yaml")] = (_STARTER / "policy.yaml").read_text()
        for file in contents:
            if file.exists() and any(map(file.samefile, sources)):
                raise ConfigError(f"{file} is the file to import from; choose another place with -c")
            if file.exists() and not force:
                raise ConfigError(f"{file} exists; choose another place with -c, or replace it with --force")
        config.parent.mkdir(parents=True, exist_ok=True)
        for file, text in contents.items():
            file.write_text(text, encoding="utf-8")
        if not offline and _add_sign_ins(config, importer):
            config.write_text(_configuration(servers, with_policy), encoding="utf-8")
    connecting = [server.name for server in servers if server.enabled and "connect" in server.settings]
    in_use = str([server.settings for server in servers if server.enabled])
    needed = {name: what for name, what in importer.variables.needed.items() if f"${{{name}}}" in in_use}
    variables = [{"variable": name, "stands_for": what} for name, what in needed.items()]
    rows = [{"upstream": server.name, "was": server.was} for server in servers]
    held = _would_hold(config, importer) if with_policy and not offline else None
    if as_json:
        found = {"written": list(map(str, contents)), "upstreams": rows, "variables": variables, "held": held}
        print_json({**found, "connect": connecting, "notes": importer.notes})
        return
    print(f"Wrote {' and '.join(map(str, contents))}.\n")
    if rows:
        print_rows(rows, ("upstream", "was"), False, "")
        print()
    if variables:
        print("What looked like a secret was not copied; read the file before you share it. Now set:")
        print_rows(variables, ("variable", "stands_for"), False, "")
        print()
    if connecting:
        print(f"Each person connects their own account to {', '.join(connecting)}, in the console.\n")
    if held:
        _print_held(held)
    for note in importer.notes:
        print(f"note: {visible(note)}", file=sys.stderr)
    option = "" if config == DEFAULT_CONFIG else f" -c {shlex.quote(str(config))}"
    print(f"Next:\n  mcp-gateway check{option}\n  mcp-gateway serve{option}")


def _configuration(servers: list[Found], with_policy: bool) -> str:
    upstreams = "".join(map(_entry, servers)) or _EXAMPLES
    if servers and not any(server.enabled for server in servers):
        upstreams += "  {}\n"
    policy = "policy: {files: [policy.yaml]}"
    parts = {"upstreams": upstreams, "policy": policy if with_policy else f"# {policy}"}
    return (_STARTER / "gateway.yaml").read_text() % parts


def _as_far_as_known(config: Path, importer: Importer) -> tuple[Settings, set[str]]:
    """The settings with the secrets that were just read, and the servers that need other variables.
    Raises ConfigError, since a stand-in may not fit where its variable is."""
    known = {**os.environ, **importer.variables.secrets}
    unset = importer.variables.needed.keys() - known.keys()
    lacking = {
        server.name
        for server in importer.servers.values()
        if server.enabled and any(f"${{{name}}}" in str(server.settings) for name in unset)
    }
    return load_settings(config, dict.fromkeys(unset, "http://unset.invalid") | known), lacking


def _add_sign_ins(config: Path, importer: Importer) -> bool:
    """Asks each remote server that has no credential whether it wants one."""
    needs = {}
    bare = {name for name, server in importer.servers.items() if "url" in server.settings}
    with suppress(ConfigError):
        if bare:
            settings, lacking = _as_far_as_known(config, importer)
            needs = asyncio.run(sign_in_needs(settings, bare - lacking))
    for name, need in needs.items():
        server = importer.servers[name]
        server.settings["connect"] = need.connect
        importer.notes = [note for note in importer.notes if note != f"{server.was}: {BRIDGE_NOTE}"]
        importer.notes += [f"{server.was}: {need.remaining}"] * bool(need.remaining)
    return bool(needs)


def _would_hold(config: Path, importer: Importer) -> list[dict[str, Any]]:
    """Starts the servers. Those that cannot say get a note."""
    lacking: set[str] = set()

    async def survey(settings: Settings) -> list[dict[str, Any]]:
        upstreams = {
            name: each
            for name, each in settings.upstreams.items()
            if name not in lacking and not each.connect
        }
        async with trial_gateway(replace(settings, upstreams=upstreams)) as gateway:
            await until_all_known(gateway)
            found = gateway.catalog.upstreams.by_name.values()
            lacking.update(upstream.name for upstream in found if upstream.health.state != "healthy")
            return [
                {"upstream": up.name, "tools": len(up.known_tools().by_name), "held": held_tools(gateway, up)}
                for up in found
                if up.name not in lacking
            ]

    print("Contacting the servers, to see which tools the policy holds ...", file=sys.stderr)
    held, cause = [], "The servers"
    with suppress(ConfigError):
        settings, lacking = _as_far_as_known(config, importer)
        held = asyncio.run(survey(settings))
        cause = ", ".join(sorted(lacking))
    if cause:
        importer.notes.append(f"{cause} gave no list; `check` will count the tools that the policy holds")
    return held


def _print_held(held: list[dict[str, Any]]) -> None:
    count, total = sum(len(each["held"]) for each in held), sum(each["tools"] for each in held)
    print(f"The policy holds {count} of {total} tools: each call to one waits for a person's approval.")
    for each in held:
        if each["held"]:
            print(
                visible(
                    f"  {each['upstream']}, {len(each['held'])} of {each['tools']}: {', '.join(each['held'])}"
                )
            )
    print("A tool with no annotations counts as destructive. To let one pass, add a rule.\n" if count else "")


def _entry(server: Found) -> str:
    settings: dict[str, Any] = {**server.settings, "pin": "enforce"}
    text, yaml = io.StringIO(), YAML()
    if "args" in settings:
        settings["args"] = CommentedSeq(settings["args"])
        settings["args"].fa.set_flow_style()
    yaml.width = 1 << 20
    yaml.dump({server.name: settings}, text)
    return textwrap.indent(text.getvalue(), "  " if server.enabled else "  # ")
