"""Coverage-guided fuzzing of the parsers that this project wrote. Keep a find as a test of its parser.

.venv/bin/pip install atheris
.venv/bin/python -m tests.fuzz TARGET -max_total_time=60
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from gateway.api.times import moment_in
from gateway.base.errors import RequestError
from gateway.base.escaping import visible, visible_json
from gateway.base.principal import Principal
from gateway.base.redaction import Redactor
from gateway.catalog.resources import template_fit
from gateway.cli.mcp_clients.importer import Importer
from gateway.cli.mcp_clients.variables import Respeller, Variables
from gateway.policy.arguments import parse_arguments
from gateway.policy.conditions import Condition
from gateway.policy.model import PolicyFile, Rule
from gateway.policy.plan import Subject
from gateway.policy.rulebook import Rulebook
from gateway.protocol.classify import accepts, classify
from gateway.protocol.errors import RpcError
from gateway.protocol.headers import from_header, to_header
from gateway.protocol.lenient import is_broken_response, read_messages
from gateway.protocol.measure import holds_more_than, nests_deeper_than
from gateway.protocol.messages import parse
from gateway.protocol.sse import EventParser
from gateway.protocol.uris import uris_in
from gateway.search.terms import query_terms, terms_of
from gateway.settings.document import ConfigError, read_document
from gateway.settings.loader import load_settings
from gateway.upstream.lists.listing import TOOLS, build_listing

ROOT = Path(__file__).parents[1]
CALL = (
    b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","arguments":{"n":[1.5,"\\ud83d\\ude00"]},'
    b'"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28",'
    b'"io.modelcontextprotocol/clientCapabilities":{"elicitation":{"url":{}},"extensions":{}}}}}'
)
TOOL = (
    b'{"name":"a","inputSchema":{"type":"object","properties":{"b":{"type":"string","x-mcp-header":"B"}}},'
    b'"outputSchema":{"type":"array","items":{"$ref":"#/$defs/c"}},"annotations":{"readOnlyHint":true}}'
)


def stream(data):
    whole, pieces, cut = EventParser(64), EventParser(64), len(data) // 3
    names = [event.name for event in pieces.feed(data[:cut]) + pieces.feed(data[cut:])]
    assert [event.name for event in whole.feed(data)] == names and whole.last_id == pieces.last_id


def message(data):
    holds_more_than(data, 3)
    is_broken_response(data)
    with suppress(RpcError):
        read_messages(data)
    with suppress(RpcError, UnicodeDecodeError):
        data.decode()
        body = parse(data)
        nests_deeper_than(data, 3)
        classify({"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "a"}, body)
        uris_in(msgspec.Raw(data))
        Redactor().document(data)
        parse_arguments(data)
        assert json.loads(visible_json(data), parse_int=str) == json.loads(data, parse_int=str)


def tool(data):
    with suppress(msgspec.DecodeError):
        item = msgspec.json.decode(data, type=msgspec.Raw)
        build_listing(TOOLS, [item], str, tasks=True)


def text(data):
    words = data.decode(errors="replace")
    assert from_header(to_header(words)) == words and visible(words).isprintable()
    for reader in (accepts, terms_of, query_terms, Redactor().text):
        reader(words)
    template_fit(*words.partition(" ")[::2])
    Respeller(Variables(), "a", ROOT, ROOT, {}).arguments("npx", words.split("\n"), ())
    rules = PolicyFile(rules=(Rule(resources=("file:///a/*",), effect="allow"),))
    Rulebook([rules], "deny").plan(Subject("resources", words, "a", listed=False), Principal("a"))
    with suppress(RequestError):
        moment_in("since", words, 0)
    with suppress(RpcError):
        from_header(words)


def condition(data):
    source, _, arguments = data.decode(errors="replace").partition("\n")
    try:
        compiled, given = Condition(source), parse_arguments(arguments.encode())
    except (ValueError, RpcError, RecursionError):
        return
    compiled.evaluate(Subject("tools", "a__b", "a").facts(Principal("a")), given)


def from_file(read):
    def target(data):
        with tempfile.NamedTemporaryFile() as file, suppress(ConfigError):
            file.write(data)
            file.flush()
            read(Path(file.name))

    return target


# Each with something valid to start from.
TARGETS = {
    "stream": (stream, [b"\xef\xbb\xbfid: 1\r\nevent: a\nretry: 5\ndata: x\ndata: y\n\n: hi\n"]),
    "message": (message, [CALL, b"[%b]" % CALL, b'{"jsonrpc":"2.0","id":1,"error":{"code":1,"message":""}}']),
    "tool": (tool, [TOOL]),
    "text": (
        text,
        [b"file:///a/%2e./{x} =?base64?YQ==?=", b"2026-01-31T09:00:00 01:00", b"--key\n${A:-b}://c:d@e"],
    ),
    "condition": (condition, [b'args.a[0] == \'x\' && args[\'b\'].c in [1, 2]\n{"a":["x"],"b":{"c":1e9}}']),
    "config": (
        from_file(lambda file: load_settings(file, {})),
        [path.read_bytes() for path in (ROOT / "gateway.example.yaml", ROOT / "config/local-dev.yaml")],
    ),
    "policy": (
        from_file(lambda file: read_document(file, PolicyFile, {})),
        [(ROOT / "policies/demo-shop.yaml").read_bytes()],
    ),
    "import": (
        from_file(lambda file: Importer().read(file)),
        [
            b"{servers:{a:{command:'b c',args:['${env:D}'],env:{E:1},cwd:'f'},g:{url:'http://h',headers:{I:'j'}}}}"
        ],
    ),
}

if __name__ == "__main__":
    import atheris

    run, seeds = TARGETS[sys.argv.pop(1)]
    atheris.instrument_all()
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], run)
        atheris.Fuzz()
