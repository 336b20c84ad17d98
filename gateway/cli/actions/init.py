"""What `mcp-gateway init` does."""

import io
import shlex
import sys
import textwrap
from importlib.resources import files
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from gateway.base.escaping import visible
from gateway.cli.access import DEFAULT_CONFIG
from gateway.cli.files import reporting
from gateway.cli.mcp_clients.importer import Found, Importer
from gateway.cli.output import print_json, print_rows
from gateway.settings.document import ConfigError

_STARTER = files("gateway.cli.actions") / "starter"
_EXAMPLES = """\
  shop: # a demo; replace it with your own
    command: mcp-gateway
    args: [demo, shop]
  # billing:
  #   url: https://billing.example.com/mcp
  #   headers: {Authorization: "Bearer ${BILLING_TOKEN}"}
"""


def run_init(config: Path, sources: list[Path], with_policy: bool, force: bool, as_json: bool) -> None:
    importer = Importer()
    with reporting(config):
        for source in sources:
            importer.read(source)
        servers = list(importer.servers.values())
        if sources and not servers:
            raise ConfigError(visible(f"no server could be imported: {'; '.join(importer.notes)}"))
        upstreams = "".join(map(_entry, servers)) or _EXAMPLES
        if servers and not any(server.enabled for server in servers):
            upstreams += "  {}\n"
        policy = "policy: {files: [policy.yaml]}"
        parts = {"upstreams": upstreams, "policy": policy if with_policy else f"# {policy}"}
        contents = {config: (_STARTER / "gateway.yaml").read_text() % parts}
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
    needed = {name: what for name, what in importer.variables.needed.items() if f"${{{name}}}" in upstreams}
    variables = [{"variable": name, "stands_for": what} for name, what in needed.items()]
    rows = [{"upstream": server.name, "was": server.was} for server in servers]
    if as_json:
        written = list(map(str, contents))
        print_json({"written": written, "upstreams": rows, "variables": variables, "notes": importer.notes})
        return
    print(f"Wrote {' and '.join(map(str, contents))}.\n")
    if rows:
        print_rows(rows, ("upstream", "was"), False, "")
        print()
    if variables:
        print("What looked like a secret was not copied; read the file before you share it. Now set:")
        print_rows(variables, ("variable", "stands_for"), False, "")
        print()
    for note in importer.notes:
        print(f"note: {visible(note)}", file=sys.stderr)
    option = "" if config == DEFAULT_CONFIG else f" -c {shlex.quote(str(config))}"
    print(f"Next:\n  mcp-gateway check{option}\n  mcp-gateway serve{option}")


def _entry(server: Found) -> str:
    settings, text, yaml = dict(server.settings), io.StringIO(), YAML()
    if "args" in settings:
        settings["args"] = CommentedSeq(settings["args"])
        settings["args"].fa.set_flow_style()
    yaml.width = 1 << 20
    yaml.dump({server.name: settings}, text)
    return textwrap.indent(text.getvalue(), "  " if server.enabled else "  # ")
