"""The dashboard and the alert rules ask only for what a gateway exports."""

import json
from collections import defaultdict
from typing import get_args

import promql_parser
import pytest
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from gateway.activity.events import Outcome
from tests.servers.slack import Slack
from tests.support.processes import ROOT, missing

FOLDER = ROOT / "config" / "monitoring"
ADDED_BY_PROMETHEUS = {"job", "instance", "namespace"}


def queries():
    for group in YAML(typ="safe").load(FOLDER / "alerts.yaml")["groups"]:
        yield from (rule["expr"] for rule in group["rules"])
    for panel in json.loads((FOLDER / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            yield target["expr"].replace("$__rate_interval", "1m").replace("$__range", "1h")


def nodes_of(expression):
    nodes = []
    promql_parser.walk(expression, nodes.append)
    return nodes


def selectors_in(expression):
    nodes = (getattr(node, "vector_selector", node) for node in nodes_of(expression))
    return [node for node in nodes if isinstance(node, promql_parser.VectorSelector)]


def faults_in(query, labels_of):
    whole, faults = promql_parser.parse(query), set()
    used = [(each, {matcher.name for matcher in each.matchers.matchers}) for each in selectors_in(whole)]
    assert used
    for node in nodes_of(whole):
        if isinstance(node, promql_parser.AggregateExpr) and node.modifier:
            used += [(each, set(node.modifier.labels)) for each in selectors_in(node.expr)]
    for selector, labels in used:
        known = labels_of.get(selector.name)
        faults |= {selector.name} if known is None else labels - known - ADDED_BY_PROMETHEUS
        for matcher in selector.matchers.matchers:
            if matcher.name == "outcome":
                faults |= set(matcher.value.split("|")) - set(get_args(Outcome))
    return faults


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_every_metric_label_and_outcome_in_a_query_exists(serve, puppet, aiohttp_server, clock, http):
    slack = await Slack(aiohttp_server, clock, http).start()
    gateway = await serve(
        {"up": await puppet("modern")}, server={"metrics": "public"}, slack=slack.settings("signed")
    )
    await gateway.wire("modern").call("up__echo")
    labels_of = defaultdict(set, up=set())
    async with http.get(f"{gateway.url}/metrics") as response:
        for family in text_string_to_metric_families(await response.text()):
            for sample in family.samples:
                labels_of[sample.name] |= sample.labels.keys()
    if "process_cpu_seconds_total" not in labels_of:
        missing("/proc")

    assert {query: faults for query in queries() if (faults := faults_in(query, labels_of))} == {}
    wrong = 'sum by (server) (rate(mcp_gateway_tool_calls_total{outcome="fine"}[1m])) + mcp_gateway_calls'
    assert faults_in(wrong, labels_of) == {"server", "fine", "mcp_gateway_calls"}
