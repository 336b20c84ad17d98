import pytest

from gateway.base.detectors.kinds import DETECTORS, masked, merged
from gateway.base.redaction import MASK, Redactor
from tests.support.guards import CARD, IBAN, KEY, SSN

RANDOM = "Zq81hTzp4Lx9w2Ab7Kc3"
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{RANDOM * 3}\n-----END RSA PRIVATE KEY-----"


def mask(kind, text):
    spans = (found for each in DETECTORS[kind] for _, found in each.candidates(text.encode()) if found)
    return masked(text.encode(), merged((*span, kind) for span in spans), "#").decode()


@pytest.mark.parametrize(
    ("kind", "around", "found"),
    [
        ("card", "é {} é", CARD),
        ("card", "{},12/30", CARD.replace(" ", "")),
        ("card", "({}).", CARD.replace(" ", "-")),
        ("card", "{}", CARD.replace(" ", "\u00a0")),
        ("card", "{} 123", CARD),
        ("card", "2026 {}", CARD),
        ("card", "{0} {0}", CARD),
        ("card", "first\\n{}", "3782 822463 10005"),
        ("card", "{}", "2223003122003222"),
        ("card", "Visa: {}", "4222222222222"),
        ("iban", "to {} by Monday", IBAN),
        ("iban", "{} from them", "BE68 5390 0754 7034"),
        ("iban", "{}.", "de89370400440532013000"),
        ("us_ssn", "{}", SSN),
        ("us_ssn", "SSN: {}", "078051120"),
        ("email", "<{}>", "a.b+c@mail.example.co.uk"),
        ("email", "to:\\n{}.", "zoë@example.com"),
        ("secrets", "key {} end", KEY),
        ("secrets", "\x1b[93m{}\x1b[0m", f"ghp_{RANDOM}"),
        ("secrets", "{}", f"sk-ant-api03-{RANDOM}"),
        ("secrets", "{}", f"eyJhbGciOiJIUzI1NiJ9.e30.{RANDOM}"),
        ("secrets", "a\n{}\nb", PEM),
        ("secrets", "12: {}\n", PEM.replace("\n", '" +\n13: "')),
        ("secrets", "Authorization: Bearer {}", RANDOM),
        ("secrets", "postgres://app:{}@db/x", "hunter2"),
        ("secrets", "aws_secret_access_key = {}", "wJalrXUtnFEMI/K7MDENG/bPxRfiCY" + "EXAMPLEKEY"),
        ("secrets", "DB_PASSWORD={}\n", "correcthorse"),
        ("secrets", '"password": "{}",', "hunter22"),
        ("secrets", "?access_token={}&page=2", RANDOM),
        ("secrets", "APP_PASSWORD={}\n", "Tr0ub4dor&3(x)"),
        ("secrets", "password: {}", "s3cr3t,with;stuff"),
        ("secrets", "Pwd={};Initial Catalog=x", "s3cr3t-9"),
        ("secrets", "mongodb://app:{}@db/app", "p@ss9word"),
        ("secrets", '"redis://:{}@db","to":"a@b"', "hunter2"),
        ("secrets", "SECRET_KEY={}", "django-insecure-x7(k!2m@9z#q"),
        ("secrets", 'ADMIN_PASSWORD="{}"', "correct horse battery staple"),
        ("secrets", "PASSWORD={}", "$ecr3tP4ss99"),
        ("secrets", "PASSWORD={}", "Summer.Rain"),
        ("secrets", "<db:password>{}</db:password>", RANDOM),
        ("secrets", "1\t{}\nthe end", f"-----BEGIN PRIVATE KEY-----\n2\t{RANDOM * 3}\n3\t{RANDOM * 3}"),
        ("secrets", "mysql --password {}", RANDOM),
        ("secrets", "My password is {}.", "Tr0ub4dor&3"),
    ],
)
def test_it_masks_all_of_a_find_and_nothing_else(kind, around, found):
    assert mask(kind, around.format(found)) == around.format("#")


@pytest.mark.parametrize(
    "text",
    [
        "4111 1111 1111 1112",
        "0.4111111111111111",
        "id 4222222222222",
        "card 0000 0000 0000 0000",
        "12345678-4111-1111-1111-111111111111",
        "GB82 WEST 1234 5698 7654 33",
        "000-45-6789 666-45-6789 900-45-6789 123-00-6789 1-123-45-6789 123456789",
        "logo@2x.png git@example.com:a/b.git lodash@4.17.21",
        "pk_order_lines_by_customer sk-learn-is-a-library",
        "token = lexer.next_token()",
        "password: ${DB_PASSWORD}",
        "connect(PASSWORD=read_secret(), token=$TOKEN, kind=Token::Identifier2)",
        "if (password === confirm2) {",
        "password = self.password1",
        f'{{"nextPageToken": "{RANDOM}", "max_tokens": 4096, "token": "USDC"}}',
        'label = {"password": "Enter your password"}',
        "postgres://user:password@host/db",
        'if line == "-----BEGIN PRIVATE KEY-----": return',
        "The token is invalid. Basic training, by the bearer thereof.",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert [mask(kind, text) for kind in DETECTORS] == [text] * len(DETECTORS)


def test_logs_and_events_mask_numbers_too_but_not_the_addresses_that_name_people():
    value = {
        "a": f"{CARD}, {IBAN}, {SSN}, a@example.com",
        "n": 4111111111111111,
        "why": "the token is invalid",
    }
    assert Redactor().value(value) == value | {"a": f"{MASK}, {MASK}, {MASK}, a@example.com", "n": MASK}
