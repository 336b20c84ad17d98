"""Made-up secrets and numbers, and guards for them."""

CARD, IBAN, SSN = "4111 1111 1111 1111", "GB82 WEST 1234 5698 7654 32", "123-45-6789"
KEY = "AKIA" + "IOSFODNN7EXAMPLE"
EVERYWHERE = {"tools": ["*"], "resources": ["*"], "prompts": ["*"]}
MASKED_CARD = "[redacted:card]"


def guard(**terms):
    finds = {} if {"patterns", "max_bytes", "url"} & terms.keys() else {"find": ["secrets", "card"]}
    return {"name": "g", **EVERYWHERE, **finds, **terms}


def details_of(result):
    return result["_meta"]["mcp-gateway/outcome"]
