"""The rule alone: nothing here opens a connection."""

import subprocess
import sys

import pytest

from toolbus_executor.hosts import HostNotAllowed, Origin, check_hosts, require_declared

HOSTS = ["API.example.com", "*.cdn.example.com", "db.example.com:8443", "http://[::1]:8080"]


@pytest.mark.parametrize(
    "origin",
    [
        ("https", "api.example.com", 443),
        ("https", "a.b.cdn.example.com", 443),
        ("https", "db.example.com", 8443),
        ("http", "::1", 8080),
    ],
)
def test_a_declaration_allows_its_origin_on_that_scheme_and_port_only(origin):
    origin = Origin(*origin)
    require_declared(origin, HOSTS)
    other_scheme = "http" if origin.scheme == "https" else "https"
    for other in (origin._replace(port=444), origin._replace(scheme=other_scheme)):
        with pytest.raises(HostNotAllowed):
            require_declared(other, HOSTS)


@pytest.mark.parametrize(
    "host",
    [
        "x.api.example.com",
        "api.example.com.test",
        "cdn.example.com",
        "xcdn.example.com",
        "a%00.cdn.example.com",
        "*.cdn.example.com",
    ],
)
def test_similar_names_are_refused(host):
    with pytest.raises(HostNotAllowed):
        require_declared(Origin("https", host, 443), HOSTS)


@pytest.mark.parametrize(
    "declaration",
    ["", "*", "*.com", "*.0.0.1", "a.*.test", "a.test/v1", "u@a.test", "ftp://a.test", "a.test:0", "bü.test"],
)
def test_bad_declarations(declaration):
    with pytest.raises(ValueError, match="is not a host"):
        check_hosts([declaration])


def test_exact_hosts_are_not_searched_one_by_one(monkeypatch):
    monkeypatch.delattr(Origin, "covers")
    require_declared(Origin("https", "b.test", 443), ["a.test", "b.test"])


def test_a_bare_string_is_not_a_list():
    with pytest.raises(ValueError, match="must be a list"):
        check_hosts("localhost")


def test_checking_hosts_does_not_load_httpx():
    code = "import sys, toolbus_executor.hosts; sys.exit('httpx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
