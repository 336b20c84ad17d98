import pytest

from gateway.auth.oauth_server.clients import Client
from gateway.auth.oauth_server.redirects import is_allowed, matches


@pytest.mark.parametrize(
    ("uri", "prefix", "allowed"),
    [
        ("https://chat.example.com/cb", "https://Chat.example.com", True),
        ("https://chat.example.com/cb?a=b", "https://chat.example.com/cb", True),
        ("cursor://anysphere.cursor-mcp/oauth/callback", "cursor://", True),
        ("com.example.app:/cb", "com.example.app:", True),
        ("http://[::1]:9/cb", "https://chat.example.com", True),
        ("https://chat.example.com.evil.test/cb", "https://chat.example.com", False),
        ("https://chat.example.com@evil.test/cb", "https://chat.example.com", False),
        ("https://chat.example.com:8443/cb", "https://chat.example.com", False),
        ("https://chat.example.com/cb-other", "https://chat.example.com/cb", False),
        ("https://chat.example.com/cb/../other", "https://chat.example.com/cb/", False),
        ("http://chat.example.com/cb", "http://chat.example.com", False),
        ("https:/chat.example.com", "https:", False),
        ("//chat.example.com", None, False),
        ("https://chät.example.com/", None, False),
        ("https://chat.example.com/\r\nSet-Cookie:a", None, False),
        ("data:text/html,a", None, False),
    ],
)
def test_which_redirect_uris_are_allowed(uri, prefix, allowed):
    assert is_allowed(uri, [prefix] if prefix else []) is allowed


@pytest.mark.parametrize(
    ("asked", "registered", "same"),
    [
        ("http://localhost:5/cb", "http://localhost/cb", True),
        ("http://[::1]:5/cb", "http://[::1]:6/cb", True),
        ("http://localhost:5/cb", "http://127.0.0.1:5/cb", False),
        ("http://localhost:5/cb?a", "http://localhost:5/cb", False),
        ("http://localhost:x/cb", "http://localhost:5/cb", False),
        ("https://a.example/cb/", "https://a.example/cb", False),
    ],
)
def test_only_a_loopback_port_may_differ(asked, registered, same):
    assert matches(asked, registered) is same


@pytest.mark.parametrize(
    ("name", "agent"),
    [("Claude Code (gateway)", "claude-code-gateway"), ("Café/../x", "cafe-x"), ("助手", "client")],
)
def test_a_clients_name_becomes_a_plain_one(name, agent):
    assert Client("id", name).agent_name == agent
