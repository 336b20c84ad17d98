import json
import re

import jsonschema
import pytest
from ruamel.yaml import YAML

from gateway.settings.document import ConfigError
from gateway.settings.loader import load_settings
from gateway.settings.reference import json_schema, markdown_reference
from tests.support.processes import ROOT

MINIMAL = "upstreams:\n  shop:\n    url: http://127.0.0.1:9000/mcp\n"
SHIPPED = [
    ROOT / "gateway.example.yaml",
    *(p for p in (ROOT / "config").glob("*.yaml") if "compose" not in p.name),
]


@pytest.fixture
def load(tmp_path):
    def load(source, **environment):
        (tmp_path / "g.yaml").write_bytes(source if isinstance(source, bytes) else source.encode())
        return load_settings(tmp_path / "g.yaml", environment)

    return load


def test_three_lines_are_enough(load, tmp_path):
    settings = load(MINIMAL)
    assert (settings.server.port, settings.sessions.timeout) == (3000, 86400)
    assert settings.store == f"sqlite:///{tmp_path}/data/gateway.db"


@pytest.mark.parametrize(("name", "cause"), [("ci", "an earlier token has this name"), ("2", "use a letter")])
def test_a_tokens_name_cannot_be_taken_for_anothers(load, name, cause):
    tokens = [{"token": "a", "principal": "a", "name": "ci"}, {"token": "b", "principal": "b", "name": name}]
    with pytest.raises(ConfigError, match=rf"tokens\[1\].name: {cause}"):
        load(MINIMAL + f"auth: {json.dumps({'tokens': tokens})}")


def test_variables_expand_and_take_the_type_of_their_key(load):
    settings = load(
        MINIMAL + "    timeout: ${T}\nserver:\n  port: ${P:-8080}\n  debug: ${D}\n  name: a-${N}-$${N}\n",
        T="500ms", D="TRUE", N="x: [y",
    )  # fmt: skip
    assert (settings.server.port, settings.server.debug, settings.server.name) == (8080, True, "a-x: [y-${N}")
    assert settings.upstreams["shop"].timeout == 0.5


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"a b\n", "a b"),
        (b"\xef\xbb\xbfa b\r\n", "a b"),
        (b"a\n\n", "a\n"),
        (b"${N} ${file:x}", "${N} ${file:x}"),
    ],
)
def test_a_value_can_come_from_a_file(load, tmp_path, content, text):
    (tmp_path / "value").write_bytes(content)
    assert (
        load(MINIMAL + "instructions: <${file:value}> ${file:-b} $${file:c}").instructions
        == f"<{text}> b ${{file:c}}"
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "No such file"), (".", "regular file"), ("binary", "UTF-8"), ("large", "1 MiB")],
)
def test_a_file_that_cannot_be_a_value_is_named(load, tmp_path, name, cause):
    (tmp_path / "binary").write_bytes(b"s3cret\xff")
    (tmp_path / "large").write_bytes(b"s3cret" * 200_000)
    with pytest.raises(ConfigError, match=f"instructions: .*'{name}'.*{cause}") as raised:
        load(MINIMAL + f"instructions: ${{file:{name}}}")
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("written", "seconds"), [("30s", 30), ("2m", 120), ("1H", 3600), ("30d", 2592000), ("1.5", 1.5)]
)
def test_durations(load, written, seconds):
    assert load(f"{MINIMAL}    timeout: {written}\n").upstreams["shop"].timeout == seconds


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    source = MINIMAL + "    protocol: legacy\ninstructions: |\n  Café\n  au lait\n"
    assert load(source.replace("legacy", "Legacy").replace("\n", "\r\n").encode(encoding)) == load(source)


def test_text_stays_as_written(load):
    upstream = load("upstreams:\n  a: {command: x, args: [007, 1.10, no], env: {N: 1}}\n").upstreams["a"]
    assert (upstream.args, upstream.env) == (("007", "1.10", "no"), {"N": "1"})


def test_anchors_and_merges(load):
    settings = load("upstreams:\n  a: &base {command: x, timeout: 5}\n  b: {<<: *base, timeout: 6}\n")
    assert [(u.command, u.timeout) for u in settings.upstreams.values()] == [("x", 5), ("x", 6)]


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("    timout: 5s", r":4: upstreams.shop.timout: unknown key; did you mean 'timeout'\?"),
        ("    url: http://x.test", ":4: upstreams.shop.url: repeats the key on line 3"),
        ("    timeout: soon", ":4: upstreams.shop.timeout: expected a duration"),
        ("    protocol: modren", ":4: upstreams.shop.protocol: .*did you mean 'modern'"),
        ("    oauth: {client_id: a, token_url: 'http://id.test/token'}", "oauth.token_url: must be https"),
        ("    tls: {key: k.pem}", "tls.key: needs 'cert'"),
        ("auth: {jwt: [{issuer: 'https://id.test'}]}", r":4: auth.jwt\[0\].audience: is required"),
        ("auth: {jwt: [{issuer: app, audience: a}]}", "issuer: expected a URL"),
        ("auth: {jwt: [{issuer: app, audience: a, secret: short}]}", "secret: must have at least 32"),
        ("auth: {jwt: [{issuer: app, audience: a, public_key: g.yaml}]}", "public_key: is not a PEM"),
        ("auth: {jwt: [{issuer: 'https://id.test', audience: a, algorithms: [hs256]}]}", "go with 'secret'"),
        ("auth: {jwt: [{issuer: 'https://id.test', audience: a, algorithms: [none]}]}", "is not allowed"),
        ("    command: x", ":2: upstreams.shop: needs either"),
        ("    isolation: shared", ":4: upstreams.shop.isolation: has no effect"),
        ('    headers: {A: "${NOPE}"}', ":4: upstreams.shop.headers.A: the variable NOPE is not set"),
        ('    headers: {A: "a\\nb"}', ":4: upstreams.shop.headers.A: is not a legal HTTP header"),
        ("  Big__Name: {command: x}", ":4: upstreams.Big__Name: use lower case"),
        ("  action: {command: x}", ":4: upstreams.action: is reserved"),
        (f"  {'n' * 40}: {{command: x}}", ":4: upstreams.n+.prefix: set a prefix of at most 36"),
        ("  a: {command: x, args: -y}", ":4: upstreams.a.args: expected a list"),
        ("  a: {url: localhost:9000}", ":4: upstreams.a.url: expected a URL"),
        ("server:\n  port: 70000", ":5: server.port: expected a whole number <= 65535"),
        ("server:\n  port: [1]", ":5: server.port: expected a single value"),
        ("server: &a {<<: {<<: *a}}", "server: a mapping cannot be merged into itself"),
        ("secret: ${file:~nobody-here/x}", ":4: secret: "),
        ("server: 3000", ":4: server: expected a mapping"),
        ("server:\n\tport: 1", ":5: not valid YAML"),
        ("store: mysql://db", ":4: store: expected sqlite"),
        ("store: postgresql://me:p@ss@db/gateway", ":4: store: expected sqlite"),
        ("store: postgresql://me:pa/ss@db/gateway", ":4: store: expected sqlite"),
        ("store: redis://a,b/0", ":4: store: expected sqlite"),
        ("auth:\n  tokens:\n  - {token: t}", r":6: auth.tokens\[0\].principal: is required"),
        (
            "auth:\n  tokens:\n  - {token: t, principal: a, kind: agent, roles: [admin]}",
            "an agent cannot hold roles",
        ),
        (
            "auth:\n  tokens:\n  - {token: t, principal: a}\n  - {token: t, principal: b}",
            ":7: .* same as an earlier",
        ),
        (
            "auth:\n  tokens:\n  - {token: t, principal: a}\n  - {token: u, principal: a, kind: agent}",
            ":7: .*second kind",
        ),
    ],
)
def test_errors_name_the_file_line_key_and_fix(load, extra, expected):
    with pytest.raises(ConfigError, match=rf"g\.yaml.*{expected}"):
        load(MINIMAL + extra + "\n")


@pytest.mark.parametrize(
    "extra", ["server: {port: '${S}'}", "store: ${S}", "secret: 'hunter2", "secret: ${S}"]
)
def test_errors_hold_no_secret(load, extra):
    with pytest.raises(ConfigError) as error:
        load(MINIMAL + extra, S="hunter2")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("source", "expected"), [(b"", "upstreams: is required"), (b"a: \xe9", "save it as UTF-8")]
)
def test_a_file_that_is_no_configuration(load, source, expected):
    with pytest.raises(ConfigError, match=expected):
        load(source)


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.name)
def test_shipped_files_load_and_fit_the_schema(file):
    required = dict.fromkeys(re.findall(r"\$\{(\w+)\}", file.read_text()), "a-value-of-some-length")
    required |= {"PUBLIC_URL": "https://mcp.example.com", "REDIS_URL": "redis://redis:6379/0"}
    assert load_settings(file, required).upstreams
    jsonschema.validate(YAML(typ="safe").load(file), json_schema())


def test_the_schema_refuses_what_the_loader_does():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"upstreams": {"a": {"url": "http://x.test", "timout": 5}}}, json_schema())


def test_the_generated_files_are_current():
    """If not, run scripts/generate."""
    assert json.loads((ROOT / "config" / "gateway.schema.json").read_text()) == json.loads(
        json.dumps(json_schema())
    )
    assert markdown_reference() in (ROOT / "docs" / "configuration.md").read_text()


def test_a_home_folder_that_nobody_has_is_an_ordinary_name(load, tmp_path):
    settings = load("upstreams: {}\nstore: sqlite:///~typo/a.db\npolicy: {files: [~typo/p.yaml]}")
    assert (settings.store, settings.policy.files) == (
        f"sqlite:///{tmp_path}/~typo/a.db",
        (tmp_path / "~typo/p.yaml",),
    )


@pytest.mark.parametrize("url", ["https://s3cret-token@host/mcp", "https://me:s3cret-token@host/mcp"])
def test_a_credential_in_a_url_is_a_secret(load, url):
    assert "s3cret-token" in set(load(f"upstreams: {{a: {{url: '{url}'}}}}").secrets())


@pytest.mark.parametrize(
    "store", ["postgresql://me:s3cret%2F@a,[::1]:5/db", "postgres://a/db?password=s3cret/"]
)
def test_a_databases_password_is_a_secret(load, store):
    assert "s3cret/" in set(load(f"upstreams: {{}}\nstore: '{store}'").secrets())
