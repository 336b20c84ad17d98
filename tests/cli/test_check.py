import json
import sys

from tests.servers.puppet import Failure, tool
from tests.support.cli import cli_process
from tests.support.harness import policy_with
from tests.support.ports import free_port


async def test_each_fault_is_named_and_gives_a_failing_status(tmp_path, puppet, provider, monkeypatch):
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "company.pem")
    good, mute = await puppet("legacy", [tool("echo"), tool("bad", inputSchema=[])]), await puppet("modern")

    def refuse(turn):
        raise Failure(-32000, "no list today")

    mute.on["tools/list"], nowhere = refuse, f"127.0.0.1:{free_port()}"
    crash = "import os; raise SystemExit('bad token ' + os.environ['TOKEN'])"
    config = {
        "store": f"redis://{nowhere}",
        "auth": {"jwt": [provider.settings(), provider.settings(name="gone", issuer=f"http://{nowhere}")]},
        "webhooks": {
            "handlers": [{"url": f"http://{nowhere}", "format": "slack", "events": ["trigger.dead"]}]
        },
        "policy": policy_with(
            tmp_path,
            {
                "rules": [{"tools": ["good__typo"], "effect": "deny"}],
                "tests": [{"tool": "good__echo", "expect": "deny"}],
            },
        ),
        "upstreams": {
            "good": {"url": good.url},
            "mute": {"url": mute.url},
            "gone": {"url": f"http://{nowhere}/mcp"},
            "crash": {"command": sys.executable, "args": ["-c", crash], "env": {"TOKEN": "not-to-be-shown"}},
        },
    }
    (tmp_path / "gateway.yaml").write_text(json.dumps(config))
    ran = await cli_process("check", cwd=tmp_path)
    assert ran.status == 1 and "good\thealthy\tlegacy\thttp\t1" in ran.out and "has 7 faults" in ran.out
    for said in (
        "expected deny, got allow",
        "fault: store:",
        "webhooks.handlers[0]: the url must",
        "mute: The server cannot list its tools. It said: no list today",
        "gone: The server is unreachable",
        "bad token [redacted]",
        "crash: if its command downloads anything, pass it NODE_EXTRA_CA_CERTS",
        "the issuer 'gone'",
        "warning: good: bad is withheld",
        "'good__typo' matches no tool",
    ):
        assert said in ran.out
