import json

import pytest

from gateway.base.redaction import MASK, MAX_TEXT, OVERSCAN, Redactor

SECRET = "Zq81hTzp4Lx9w2Ab7Kc3"


@pytest.mark.parametrize(
    "value",
    [
        {"password": SECRET},
        {"user": {"apiKey": [SECRET]}},
        {"X-Auth": SECRET},
        {"env": [{"name": "DB_PASSWORD", "value": SECRET}]},
        {"note": f"use sk-cs-{SECRET} for it"},
        {"note": f"Authorization: Bearer {SECRET}"},
        {"url": f"postgres://app:{SECRET}@db/x"},
        {"url": f"https://x.test/?access_token={SECRET}&page=2"},
        {"body": json.dumps({"client_secret": SECRET})},
        {"jwt": f"eyJhbGciOiJIUzI1NiJ9.e30.{SECRET}"},
        {"file": f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----"},
        {f"ghp_{SECRET}": 1},
        {"note": f"password:\n{SECRET}"},
        {"note": f"password=={SECRET}"},
        {"url": f'postgres://app:a"{SECRET}@db/x'},
        {"code": '"-----BEGIN PRIVATE KEY-----\\n" +\n' + f'"{SECRET * 3}\\n" +\n' * 30},
        {"long": "x " * 505 + f"sk-{SECRET}"},
    ],
)
def test_secrets_are_masked(value):
    assert SECRET[:8] not in json.dumps(Redactor().value(value))


def test_a_configured_secret_is_masked_whatever_it_looks_like():
    assert Redactor(["plainwords"]).text("it is plainwords") == f"it is {MASK}"


def test_ordinary_values_are_kept():
    value = {
        "author": "Basic training",
        "max_tokens": 5,
        "key": "a-b",
        "path": "/task-list/overview-of-things",
    }
    assert Redactor().value(value) == value


@pytest.mark.parametrize("value", ["x" * 100_000, list(range(100_000)), [["y" * 900] * 200] * 200])
def test_what_is_kept_is_small(value):
    assert len(json.dumps(Redactor().value({"a": value}))) < 20_000


def test_masks_do_not_draw_half_of_a_later_secret_into_view():
    long, short = "L" * 1000, "second-secret-value"
    text = long + "." * (MAX_TEXT + OVERSCAN - 1010) + short
    assert short[:10] not in Redactor([long, short]).text(text)


def test_what_stands_before_a_long_secret_is_kept():
    command = "ssh db-1 with the key "
    assert Redactor(["k" * 1200]).text(command + "k" * 1200 + " " * 400).startswith(command + "[redacted]")
