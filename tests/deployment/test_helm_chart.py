"""The chart, rendered by Helm itself, and a gateway started from what it renders."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from gateway.server.reload import RELOADED
from tests.support.harness import Harness
from tests.support.ports import free_port
from tests.support.processes import ROOT, listening, missing
from tests.support.waiting import eventually

CHART = ROOT / "config" / "helm"
REQUIRED = {
    "image": {"repository": "registry.example.com/gateway", "tag": "1"},
    "publicUrl": "https://mcp.example.com",
}
EVERYTHING = {"ingress": {"enabled": True, "tlsSecretName": "tls"}, "serviceMonitor": {"enabled": True}}
SECRETS = {
    "secret": "s" * 64,
    "admin-token": "admin-token-of-some-length",
    "metrics-token": "metrics-token-of-some-length",
}
DEFAULT = YAML(typ="safe").load(CHART / "values.yaml")["config"]


def helm(*command, **values):
    program = shutil.which("helm") or missing("Helm")
    given = json.dumps(REQUIRED | values)
    return subprocess.run([program, *command, CHART, "-f", "-"], input=given, capture_output=True, text=True)


def rendered(**values):
    done = helm("template", "ours", **values)
    assert done.returncode == 0, done.stderr
    return {manifest["kind"]: manifest for manifest in YAML(typ="safe").load_all(done.stdout)}


def pod_of(manifests):
    return manifests["Deployment"]["spec"]["template"]


def mount(folder, files):
    """As the kubelet does: each file is a link through `..data`, which is swapped at once."""
    (version := folder / f"..{free_port()}").mkdir(parents=True)
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(Path("..data", name))
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_it_passes_lint(values):
    done = helm("lint", "--strict", **values)
    assert done.returncode == 0, done.stdout


def test_everything_points_at_the_pod():
    manifests = rendered(**EVERYTHING)
    service, labels = manifests["Service"], pod_of(manifests)["metadata"]["labels"]
    assert service["spec"]["selector"].items() <= labels.items()
    for kind, chosen in (
        ("Deployment", labels),
        ("PodDisruptionBudget", labels),
        ("ServiceMonitor", service["metadata"]["labels"]),
    ):
        assert manifests[kind]["spec"]["selector"]["matchLabels"].items() <= chosen.items()
    (rule,) = manifests["Ingress"]["spec"]["rules"]
    backend = {"name": service["metadata"]["name"], "port": {"name": service["spec"]["ports"][0]["name"]}}
    assert (rule["host"], rule["http"]["paths"][0]["backend"]["service"]) == ("mcp.example.com", backend)
    assert (
        manifests["Ingress"]["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-buffering"]
        == "off"
    )
    assert set(manifests) - set(rendered()) == {"Ingress", "ServiceMonitor"}


def test_the_container_is_not_root_and_cannot_write_to_its_image():
    pod = pod_of(rendered())["spec"]
    assert (
        pod["securityContext"]["runAsNonRoot"]
        and pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    )
    assert f"USER {pod['securityContext']['runAsUser']}\n" in (ROOT / "Dockerfile").read_text()


def test_the_drain_fits_the_grace_period():
    manifests = rendered(shutdown={"delaySeconds": 7, "drainSeconds": 300})
    pod, config = pod_of(manifests)["spec"], YAML().load(manifests["ConfigMap"]["data"]["gateway.yaml"])
    assert pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "7"]
    assert (config["server"]["drain"], pod["terminationGracePeriodSeconds"]) == ("300s", 317)


def test_only_what_cannot_be_reloaded_replaces_the_pods():
    plain = pod_of(rendered(config=""))
    reloaded = "".join(f"{section}: {{}}\n" for section in RELOADED) + "webhooks: {handlers: []}"
    assert pod_of(rendered(config=reloaded, files={"policy.yaml": "rules: []"})) == plain
    for values in (
        {"config": "limits: {}"},
        {"config": "webhooks: {timeout: 1s}"},
        {"server": {"workers": 2}},
    ):
        assert pod_of(rendered(**{"config": ""} | values)) != plain


@pytest.mark.parametrize("saved", ["{}", "\ufeff{}", "---\n{}\n\n", "{}# the end"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_operators_text_keeps_its_order_and_meaning(saved, newline):
    text = saved.format("upstreams:\n  z: {url: 'http://z', pin: off}\n  a: {url: '${A}'}\n").replace(
        "\n", newline
    )
    config = YAML().load(rendered(config=text)["ConfigMap"]["data"]["gateway.yaml"])
    assert list(config) == ["upstreams", "server", "store", "secret"]
    assert list(config["upstreams"].items()) == [
        ("z", {"url": "http://z", "pin": "off"}),
        ("a", {"url": "${A}"}),
    ]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"publicUrl": ""}, "set publicUrl"),
        ({"publicUrl": "https://example.com/gateway"}, "publicUrl"),
        ({"image": {"tag": "1"}}, "set image.repository"),
        ({"config": "store: sqlite:///gateway.db"}, "remove `store` from config"),
        ({"config": "a: ["}, "config is not YAML"),
        ({"server": {"drain": "5m"}}, "remove server.drain"),
        ({"config": '{"upstreams": {}}'}, "one YAML document"),
        ({"config": "upstreams: {}\n...\n"}, "one YAML document"),
        ({"server": {"metrics": "public"}, "ingress": {"enabled": True}}, "would publish /metrics"),
        ({"replica": 3}, "replica"),
        ({"replicas": None}, "replicas"),
        ({"shutdown": {"drainSeconds": None}}, "drainSeconds"),
        ({"image": REQUIRED["image"] | {"pullSecrets": ["regcred"]}}, "pullSecrets"),
        ({"podAnnotations": {"prometheus.io/scrape": True}}, "podAnnotations"),
        ({"files": {"policies/a.yaml": ""}}, "policies/a.yaml"),
        ({"files": {"gateway.yaml": ""}}, "give gateway.yaml as `config`"),
    ],
)
def test_wrong_values_are_refused(values, reason):
    done = helm("template", "ours", **values)
    assert done.returncode and reason in done.stderr


@pytest.mark.parametrize("store_url", ["postgresql"], indirect=True)
async def test_a_gateway_runs_and_reloads_from_the_rendered_files(store_url, tmp_path, http):
    def deploy(rules, **secrets):
        token = "${file:/etc/gateway-secrets/metrics-token}"
        scraper = f'    - {{token: "{token}", principal: scraper, roles: [auditor]}}\n'
        config = DEFAULT.replace("  tokens:\n", f"  tokens:\n{scraper}") + "policy: {files: [policy.yaml]}"
        manifests = rendered(config=config, files={"policy.yaml": json.dumps({"rules": rules})}, **EVERYTHING)
        (container,), files = pod_of(manifests)["spec"]["containers"], manifests["ConfigMap"]["data"]
        folders = {each["name"]: Path(f"{tmp_path}{each['mountPath']}") for each in container["volumeMounts"]}
        for old, new in {
            "${file:/": f"${{file:{tmp_path}/",
            '"host":"0.0.0.0"': '"host":"127.0.0.1"',
            f'"port":{container["ports"][0]["containerPort"]}': f'"port":{port}',
        }.items():
            assert old in files["gateway.yaml"]
            files["gateway.yaml"] = files["gateway.yaml"].replace(old, new)
        mount(folders["secrets"], SECRETS | {"store": store_url} | secrets)
        mount(folders["config"], files)
        return container, manifests["ServiceMonitor"]["spec"]["endpoints"][0]

    async def status_of(path, token=None):
        async with http.get(
            gateway.url + path, headers={"Authorization": f"Bearer {token}"} if token else {}
        ) as got:
            return got.status

    async def is_denied():
        return "shop__get_order" not in await client.tool_names()

    port, programs = free_port(), Path(sys.executable).parent
    container, scrape = deploy([{"tools": ["*"], "effect": "allow"}])
    arguments = [f"{tmp_path}{word}" if word.startswith("/") else word for word in container["args"]]
    with listening([programs / "mcp-gateway", *arguments], port, env={"PATH": str(programs)}) as process:
        gateway = Harness(http, f"http://127.0.0.1:{port}")
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert await status_of(container[probe]["httpGet"]["path"]) == 200
        assert await status_of(scrape["path"], SECRETS[scrape["authorization"]["credentials"]["key"]]) == 200
        client = gateway.wire("modern", SECRETS["admin-token"])
        await eventually(client.tool_names)
        assert "isError" not in await client.call("shop__get_order", order_id="A-1001")

        deploy(
            [{"tools": ["shop__*"], "effect": "deny"}], **{"metrics-token": "a-rotated-token-of-some-length"}
        )
        await eventually(is_denied)
        statuses = [
            await status_of("/metrics", token)
            for token in (SECRETS["metrics-token"], "a-rotated-token-of-some-length")
        ]
        assert statuses == [401, 200]
        process.send_signal(signal.SIGTERM)
        assert await asyncio.to_thread(process.wait) == 0
