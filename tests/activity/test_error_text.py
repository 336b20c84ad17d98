import json
from urllib.parse import quote

import pytest

from gateway.activity.error_text import masked_error, secrets_in
from gateway.base.redaction import Redactor
from gateway.protocol.fields import raw

LONG = "".join(f"{n:04}" for n in range(350))
ODD = 'correct horse battery "stäple"'


@pytest.mark.parametrize(
    ("arguments", "error", "expected"),
    [
        ({"credentials": {"pw": "hunter22"}}, "hunter22 is wrong", "[redacted] is wrong"),
        ({"api_keys": ["first-one", "other-one"]}, "first-one, other-one", "[redacted], [redacted]"),
        ({"items": [{"n": 1}] * 400, "password": "hunter22"}, "not hunter22", "not [redacted]"),
        ({"env": [{"name": "DB_PASSWORD", "value": "hunter22"}]}, "not hunter22", "not [redacted]"),
        ({"private_key": LONG}, f"bad {LONG}", "bad [redacted]… [1404 characters]"),
        ({"private_key": LONG}, f"bad {LONG[:40]}...", "bad [redacted]..."),
        ({"password": ODD}, f"{json.dumps(ODD)} or {quote(ODD)}", '"[redacted]" or [redacted]'),
        ({"pin": 4821}, "4821?", "[redacted]?"),
        ({"max_tokens": 4821, "word": "plain"}, "4821 plain", "4821 plain"),
    ],
)
def test_a_secret_is_masked_however_the_error_repeats_it(arguments, error, expected):
    assert masked_error(error, secrets_in(raw(arguments)), Redactor()) == expected


def test_no_cut_leaves_the_start_of_a_secret():
    for padding in range(985, 1015):
        arguments = raw({"token": "x" * padding, "password": "hunter22hunter22"})
        assert "hu" not in masked_error(
            "x" * padding + " hunter22hunter22", secrets_in(arguments), Redactor()
        )


@pytest.mark.parametrize("arguments", [{"items": [1] * 5000}, {"tokens": [f"secret-{n}" for n in range(51)]}])
def test_arguments_that_are_too_large_to_search_are_said_to_be(arguments):
    assert secrets_in(raw(arguments)) is None
