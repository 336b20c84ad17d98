"""The manual's links lead somewhere, and its examples of a configuration load."""

import re

import pytest
from markdown_it import MarkdownIt
from ruamel.yaml import YAML
from yarl import URL

from gateway.settings.loader import load_settings
from tests.support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links_in(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    links = (
        URL(each.attrs.get("href") or each.attrs["src"])
        for each in inline
        if each.type in ("link_open", "image")
    )
    return [
        ((page.parent / link.path).resolve() if link.path else page, link.fragment)
        for link in links
        if not link.scheme
    ]


def anchors_of(page):
    tokens = tokens_of(page)
    headings = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_its_heading(page):
    broken = [
        (file, at) for file, at in links_in(page) if not file.exists() or (at and at not in anchors_of(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {file for file, _ in links_in(ROOT / "README.md")} == {ROOT / "README.md"}


@pytest.mark.parametrize(
    "name", ["README.md", "docs/your-servers.md", "docs/sign-in.md", "docs/kubernetes.md"]
)
def test_a_guides_configuration_loads(name, tmp_path):
    blocks = [token.content for token in tokens_of(ROOT / name) if token.info == "yaml"]
    (whole,) = [block for block in blocks if "upstreams" in YAML().load(block)]
    (tmp_path / "gateway.yaml").write_text(whole.replace("${file:/etc/gateway-secrets/", "${file:"))
    for secret in ("login-secret", "admin-token", "billing-token"):
        (tmp_path / secret).write_text(f"{secret}-of-some-length")
    variables = dict.fromkeys(re.findall(r"\$\{(\w+)\}", whole), "a-value-of-some-length")
    variables["STORE_URL"] = "postgresql://gateway:password@db.internal/gateway"
    assert load_settings(tmp_path / "gateway.yaml", variables).upstreams
