"""Runs the official conformance suite through the gateway, for every pair of eras; against its
authorization server; and with the gateway as the client.

Exits with an error if a scenario fails that is not listed below, or one that is listed passes.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path

import aiohttp
from ruamel.yaml import YAML

from tests.support.harness import ALICE
from tests.support.oauth import OAUTH, OAuthClient, answer_of, press
from tests.support.ports import free_port
from tests.support.processes import NODE_MODULES, ROOT, GatewayProcess, sdk_http, sdk_stdio
from tests.support.visitor import Visitor

SUITE = NODE_MODULES / "@modelcontextprotocol" / "conformance"
AUTHORIZATION_SCENARIOS = 2
CLIENTS_AT_ONCE = 3
REVISIONS = {"modern": "2026-07-28", "legacy": "2025-11-25"}

# (client, upstream): {scenario: why the upstream's era cannot express it}
EXCEPTIONS = {
    ("modern", "legacy"): {
        "input-required-result-basic-elicitation": (
            'it wants the input request under the key "user_name", and a legacy request has no key'
        ),
    },
}


def scenarios(client):
    """Those that count for the score, and those that do not."""
    listed = YAML(typ="safe").load(SUITE / "requirements" / f"{REVISIONS[client]}.yaml")
    return listed["server"], [item["scenario"] for item in listed["not_scored"] if item["leg"] == "server"]


def run_suite(client, upstream, transport):
    """The checks of each scenario that failed or warned."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        # One check allows 600 ms, less than the SDK takes to start, so the process must be there already.
        server = (
            sdk_stdio(upstream, isolation="shared")
            if transport == "stdio"
            else stack.enter_context(sdk_http(upstream))
        )
        config = {
            "auth": {"anonymous": True},
            "upstreams": {"fixture": {**server, "prefix": "", "unlisted_tools": "forward"}},
        }
        gateway = stack.enter_context(GatewayProcess(folder, config).running())
        command = [
            "node",
            SUITE / "dist" / "index.js",
            "server",
            "--url",
            f"http://localhost:{gateway.port}/mcp",
        ]
        command += ["--requirements", REVISIONS[client], "--output-dir", folder / "results"]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=900)
        results = {}
        for scenario in chain(*scenarios(client)):
            reports = list(folder.glob(f"results/server-{scenario}-2[0-9][0-9][0-9]-*/checks.json"))
            if not reports:
                raise SystemExit(
                    f"{scenario} did not run:\n{finished.stdout[-2000:]}{finished.stderr[-2000:]}"
                )
            checks = json.loads(reports[0].read_text())
            results[scenario] = [check for check in checks if check["status"] in ("FAILURE", "WARNING")]
        return results


def report(client, upstream, transport, results):
    """Print the score. True if it is as expected."""
    scored, unscored = scenarios(client)
    failed = {
        name for name, checks in results.items() if any(check["status"] == "FAILURE" for check in checks)
    }
    passed, extra = (f"{len(set(group) - failed)} of {len(group)}" for group in (scored, unscored))
    print(f"{client} client, {upstream} upstream, {transport}: {passed}; unscored {extra}")
    # The unscored scenarios are held to only where both sides speak the same era.
    required = scored + unscored if client == upstream else scored
    expected = EXCEPTIONS.get((client, upstream), {})
    surprises = [name for name in required if (name in failed) != (name in expected)]
    for name in required:
        details = "; ".join(f"{check['id']}: {check.get('errorMessage')}" for check in results[name])
        if name in surprises:
            print(f"  UNEXPECTED {name}: {details or 'it passes'}")
        elif details:
            print(
                f"  exception  {name}: {expected[name]}"
                if name in expected
                else f"  warning    {name}: {details}"
            )
    return not surprises


async def allow_the_suite(gateway, folder):
    """Runs it as a registered client, and is the person at its browser."""
    async with asyncio.timeout(120), aiohttp.ClientSession() as gateway.http:
        client, person = await OAuthClient(gateway).register(), Visitor(gateway.http, gateway)
        await person.sign_in(ALICE)
        options = {"url": client.base, "client-id": client.id, "resource": f"{client.base}/mcp"}
        options |= {"port": free_port(), "output-dir": folder}
        command = [SUITE / "dist" / "index.js", "authorization", *(f"--{k}={v}" for k, v in options.items())]
        suite = await asyncio.create_subprocess_exec("node", *command, stdout=subprocess.PIPE)
        async for line in suite.stdout:
            if line.startswith(f"{client.base}/oauth/authorize".encode()):
                await answer_of(gateway.http.get((await press(person, line.decode().strip())).location))
        await suite.wait()


def run_authorization_suite():
    """True if every check succeeds."""
    with tempfile.TemporaryDirectory() as name:
        with GatewayProcess(Path(name), {"upstreams": {}, "auth": OAUTH}).running() as gateway:
            asyncio.run(allow_the_suite(gateway, name))
        reports = sorted(Path(name).glob("**/checks.json"))
        checks = [check for report in reports for check in json.loads(report.read_text())]
    failed = [check for check in checks if check["status"] != "SUCCESS"]
    print(
        f"authorization server: {len(reports)} scenarios, {len(checks) - len(failed)} of {len(checks)} checks"
    )
    for check in failed:
        print(f"  UNEXPECTED {check['id']}: {check.get('errorMessage')}")
    return len(reports) == AUTHORIZATION_SCENARIOS and not failed


def run_client_scenario(revision, scenario):
    """Its checks that failed or warned, with the suite's own verdict."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"command": f"{sys.executable} -m tests.conformance_client", "scenario": scenario}
        options |= {"spec-version": revision, "timeout": 90_000, "output-dir": folder}
        command = ["node", SUITE / "dist" / "index.js", "client", *(f"--{k}={v}" for k, v in options.items())]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=180, cwd=ROOT)
        checks = [c for report in Path(folder).glob("**/checks.json") for c in json.loads(report.read_text())]
    faults = [
        f"{c['id']}: {c.get('errorMessage') or c['description']}"
        for c in checks
        if c["status"] in ("FAILURE", "WARNING")
    ]
    if not faults and (finished.returncode or not checks):
        return [(finished.stdout + finished.stderr)[-3000:]]
    return faults


def run_client_suite(revision):
    """True if every scenario that the revision requires passes, without a warning."""
    required = YAML(typ="safe").load(SUITE / "requirements" / f"{revision}.yaml")["client"]
    with ThreadPoolExecutor(CLIENTS_AT_ONCE) as pool:
        faults = dict(zip(required, pool.map(partial(run_client_scenario, revision), required), strict=True))
    failed = {scenario: found for scenario, found in faults.items() if found}
    print(f"as a client of {revision}: {len(required) - len(failed)} of {len(required)}")
    for scenario, found in failed.items():
        print(f"  UNEXPECTED {scenario}: {'; '.join(found)}")
    return not failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--client", choices=REVISIONS, action="append")
    parser.add_argument("--upstream", choices=REVISIONS, action="append")
    parser.add_argument("--transport", choices=("http", "stdio"), action="append")
    parser.add_argument(
        "--authorization", action="store_true", help="only the authorization server's scenarios"
    )
    parser.add_argument("--as-client", action="store_true", help="only those with the gateway as the client")
    options = parser.parse_args()
    runs = [
        (client, upstream, transport)
        for transport in options.transport or ("http", "stdio")
        for client in options.client or REVISIONS
        for upstream in options.upstream or REVISIONS
    ]
    is_all = not any(vars(options).values())
    verdicts = [
        report(*run, run_suite(*run)) for run in runs if not (options.authorization or options.as_client)
    ]
    if options.authorization or is_all:
        verdicts.append(run_authorization_suite())
    if options.as_client or is_all:
        verdicts += map(run_client_suite, REVISIONS.values())
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
