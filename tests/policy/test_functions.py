import pytest

from gateway.policy.conditions import Unknown, compiled


def value_of(source, **arguments):
    outcome = compiled(source).evaluate({}, arguments)
    return None if isinstance(outcome, Unknown) else outcome


@pytest.mark.parametrize(
    ("path", "is_within"),
    [
        ("/srv/projects", True),
        ("//srv/./projects//a/../b/", True),
        ("/../srv/projects/..a", True),
        ("/srv/projects/a\\b", True),
        ("/srv/projects/../secret", False),
        ("/srv/projects-old/a", False),
        ("/srv/Projects/a", False),
        ("srv/projects/a", False),
        ("~/../srv/projects", False),
        ("", False),
        ("/srv/projects/..\\secret", None),
        ("/srv/projects/.. ", None),
        ("/srv/projects/a\0/../..", None),
        (["/srv/projects"], None),
    ],
)
def test_path_within(path, is_within):
    assert [value_of(f"path.within(args.p, '{f}')", p=path) for f in ("/srv/projects", "/srv/projects/")] == [
        is_within
    ] * 2


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("https://Example.COM.:443/a@b?c@d#e@f", "example.com"),
        ("https://example.com@evil.test/", "evil.test"),
        ("https://example.com:pw@evil.test", "evil.test"),
        ("http://10.0.0.1./", "10.0.0.1"),
        ("http://[0:0::1]:80", "::1"),
        ("http://[::ffff:10.0.0.1]/", "10.0.0.1"),
        *[
            (ambiguous, None)
            for ambiguous in (
                *("example.com/a", "//example.com", "https:example.com", "https:///example.com", "file:///a"),
                *("https://evil.test\\@example.com", "https://a@b@example.com", "https://exa\nmple.com"),
                *(" https://example.com", "https://ex%61mple.com", "https://example。com", "https://a..com"),
                *("http://2130706433", "http://0x7f.1", "http://127.1", "http://010.0.0.1", "http://a:b"),
                *(
                    "http://a[::1]",
                    "http://[::1].example.com",
                    "http://[a]@example.com",
                    "https://example.com..",
                ),
            )
        ],
    ],
)
def test_url_host(url, host):
    assert value_of("url.host(args.u) == args.h", u=url, h=host or "") is (True if host else None)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("path.within(args.p, 'srv')", "must start with /"),
        ("now.getHours('Europe/Nowhere') > 1", "no time zone"),
    ],
)
def test_a_constant_that_could_never_work_is_refused_at_once(source, words):
    with pytest.raises(ValueError, match=words):
        compiled(source)
