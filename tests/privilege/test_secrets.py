import time

import pytest

from toolbus_executor import secrets as module
from toolbus_executor.secrets import Secrets


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def test_the_most_specific_value_wins_and_all_are_redacted(tmp_path):
    environ = {"API_KEY": "v-plain"}

    def value():
        return Secrets(["api-key"], tmp_path, environ).get("api-key", "acme-eu")

    assert value() == "v-plain"
    environ["TOOLBUS_SECRET_API_KEY"] = "v-prefixed\n"
    assert value() == "v-prefixed"
    save(tmp_path / "api-key", b"v-file")
    assert value() == "v-file"
    environ["TOOLBUS_SECRET_API_KEY__ACME_EU"] = "v-own-variable"
    assert value() == "v-own-variable"
    save(tmp_path / "acme-eu" / "api-key", b"v-own-file")
    assert value() == "v-own-file"
    redactor = Secrets(["api-key"], tmp_path, environ).redactor
    assert redactor.text("v-prefixed v-file v-own-variable v-own-file") == " ".join(["[redacted]"] * 4)


def test_similar_tenants_share_nothing(caplog):
    environ = {"K": "shared", "TOOLBUS_SECRET_K__A_B": "first", "TOOLBUS_SECRET_K__a_b": "second"}
    secrets = Secrets(["K"], None, environ)
    values = [secrets.get("K", tenant) for tenant in ("a-b", "a_b", "A-B", "A_B", "a.b")]
    assert values == ["first", "second", "shared", "shared", "shared"]
    assert len(caplog.records) == 1
    assert '"A-B"' in caplog.text


@pytest.mark.parametrize(
    "tenant", ["..", "../outside", "x/../acme", "acme/", "ACME", "", ".", "\0", "a" * 999]
)
def test_a_tenant_name_is_not_a_path(tmp_path, tenant):
    for folder in (".", "outside", "secrets/acme"):
        save(tmp_path / folder / "k", b"not yours")
    with pytest.raises(LookupError):
        Secrets(["k"], tmp_path / "secrets", {}).get("k", tenant)


@pytest.mark.parametrize("content", [b"a b\nc", b"a b\nc\n", b"\xef\xbb\xbfa b\r\nc\r\n\r\n"])
def test_files_as_people_save_them(tmp_path, content):
    save(tmp_path / "k", content)
    assert Secrets(["k"], tmp_path, {}).get("k", "t") == "a b\nc"


@pytest.mark.parametrize(("content", "cause"), [(b"\n", "is empty"), ("x".encode("utf-16"), "not UTF-8")])
def test_a_broken_own_file_never_falls_back_to_the_shared_value(tmp_path, content, cause):
    save(tmp_path / "acme" / "k", content)
    with pytest.raises(LookupError, match=cause):
        Secrets(["k"], tmp_path, {"K": "shared"}).get("k", "acme")


@pytest.mark.parametrize("link", ["acme", "acme/k"])
def test_a_broken_link_never_falls_back_to_the_shared_value(tmp_path, link):
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "gone")
    with pytest.raises(LookupError, match="broken link"):
        Secrets(["k"], tmp_path, {"K": "shared"}).get("k", "acme")


def test_only_listed_names_are_opened_in_any_letter_case(tmp_path, monkeypatch):
    opened = []
    save(tmp_path / "acme" / "KEY", b"own")
    save(tmp_path / "acme" / "undeclared", b"own")
    monkeypatch.setattr(module, "_read_file", opened.append)
    Secrets(["Key", "absent"], tmp_path, {})
    assert opened == [tmp_path / "acme" / "Key"]


def test_a_folder_that_cannot_be_listed_is_still_read(tmp_path, monkeypatch):
    listdir = module.os.listdir

    def refuse(path):
        if str(path).startswith(str(tmp_path / "acme")):
            raise PermissionError
        return listdir(path)

    save(tmp_path / "acme" / "k", b"own")
    monkeypatch.setattr(module.os, "listdir", refuse)
    assert Secrets(["k"], tmp_path, {"K": "shared"}).get("k", "acme") == "own"


def test_a_known_file_survives_a_listing_that_misses_it(tmp_path, monkeypatch):
    save(tmp_path / "acme" / "k", b"own")
    secrets = Secrets(["k"], tmp_path, {"K": "shared"})
    monkeypatch.setattr(module, "_listing", lambda folder: set())
    secrets.refresh()
    assert secrets.get("k", "acme") == "own"


def test_missing_values_say_where_to_put_them(tmp_path):
    secrets = Secrets(["a", "b", "c"], tmp_path, {"TOOLBUS_SECRET_A__ONE": "value", "B": ""})
    assert secrets.missing() == ["b", "c"]
    with pytest.raises(LookupError) as error:
        secrets.get("a", "two")
    for place in (f"{tmp_path}/two/a", f"{tmp_path}/a", "TOOLBUS_SECRET_A__TWO", "TOOLBUS_SECRET_A,"):
        assert place in str(error.value)


def test_undeclared_names_are_not_read():
    with pytest.raises(LookupError):
        Secrets(["a"], None, {"B": "value"}).get("B", "t")


@pytest.mark.parametrize("names", [["../k"], ["a__b"], ["a_"], [""], ["a-b", "A_B"]])
def test_ambiguous_names_are_refused(names):
    with pytest.raises(ValueError, match=r"[Ss]ecret"):
        Secrets(names, None, {})


def test_a_kubernetes_mount_rotates_by_itself(tmp_path, monkeypatch):
    def mount(version):
        save(tmp_path / f"..{version}" / "acme" / "k", f"token-{version}".encode())
        (tmp_path / "..next").symlink_to(f"..{version}")
        (tmp_path / "..next").replace(tmp_path / "..data")

    monkeypatch.setattr(module, "REFRESH_SECONDS", 0.01)
    mount("old")
    (tmp_path / "acme").symlink_to("..data/acme")
    secrets = Secrets(["k"], tmp_path, {})
    assert secrets.get("k", "acme") == "token-old"
    mount("new")
    give_up = time.monotonic() + 30
    while secrets.get("k", "acme") != "token-new" and time.monotonic() < give_up:
        time.sleep(0.01)
    assert secrets.get("k", "acme") == "token-new"
    assert secrets.redactor.text("token-old token-new") == "[redacted] [redacted]"


def test_a_file_being_rewritten_keeps_its_value_and_a_deleted_one_does_not(tmp_path, caplog):
    save(tmp_path / "k", b"value")
    secrets = Secrets(["k"], tmp_path, {})
    save(tmp_path / "k", b"")
    secrets.refresh()
    secrets.refresh()
    assert secrets.get("k", "t") == "value"
    assert caplog.text.count(f"{tmp_path}/k is empty. Its last value stays in use") == 1
    (tmp_path / "k").unlink()
    secrets.refresh()
    assert secrets.missing() == ["k"]


def test_a_replaced_value_is_redacted_for_a_while_and_then_forgotten(tmp_path, monkeypatch):
    save(tmp_path / "k", b"first-token")
    secrets = Secrets(["k"], tmp_path, {})
    save(tmp_path / "k", b"second-token")
    secrets.refresh()
    assert secrets.redactor.text("first-token second-token") == "[redacted] [redacted]"
    monkeypatch.setattr(module, "REPLACED_SECONDS", 0)
    secrets.refresh()
    assert secrets.redactor.text("first-token second-token") == "first-token [redacted]"
    (tmp_path / "k").unlink()
    secrets.refresh()
    assert secrets.redactor.text("second-token") == "second-token"
