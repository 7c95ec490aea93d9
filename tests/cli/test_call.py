import json
import re

import pytest

from toolbus import keyfiles

HIDDEN = "pay \x1b[2J\u202e\x9b\u200b\n é 日本"


async def test_a_call_prints_its_value_as_json_in_which_everything_can_be_seen(shop):
    ran = await shop("call", "whoami", json.dumps({"text": HIDDEN}), "--user", "ann")
    assert (ran.code, ran.json) == (0, {"tenant": "acme", "user": "ann", "text": HIDDEN})
    assert ran.out.replace("\n", "").isprintable()
    assert "é 日本" in ran.out


async def test_arguments_come_from_a_file_or_a_pipe_as_people_save_them(shop, tmp_path):
    text = '{\r\n  "text": "é"\r\n}\r\n\r\n'
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "args.json").write_bytes(text.encode(encoding))
        assert (await shop("call", "whoami", "@args.json")).json["text"] == "é"
    assert (await shop("call", "whoami", "-", input=text.encode("utf-8-sig"))).json["text"] == "é"

    for content, cause in [(text.encode("cp1252"), "not UTF-8"), (b" " * 2**21, "larger than 1 MiB")]:
        ran = await shop("call", "whoami", "-", input=content)
        assert (ran.code, cause in ran.err) == (2, True)
    ran = await shop("call", "whoami", "@absent.json")
    assert (ran.code, ran.err) == (2, "toolbus: Cannot read absent.json: No such file or directory.\n")


async def test_an_error_exits_with_1_and_says_why(shop):
    for arguments, said in [
        (["whoami", '{"text": '], "INVALID_ARGS"),
        (["search", '{"query": "x"}'], "with no --role"),
        (["absent"], "toolbus tools list"),
        (["toolbus.switches.list"], "TOOL_NOT_ALLOWED"),
    ]:
        ran = await shop("call", *arguments)
        assert (ran.code, ran.out) == (1, "")
        assert said in ran.err
    ran = await shop("call", "book", '{"text": "break"}', "--json")
    assert (ran.code, ran.json["code"], ran.json["effect"]) == (1, "OUTCOME_UNKNOWN", "unknown")


async def test_a_rate_limit_says_when_to_try_again(shop):
    for _ in range(2):
        ran = await shop("call", "once_an_hour", "--role", "hourly")
    assert ran.code == 1 and re.search(r"RATE_LIMITED.*Try again in 3\d{3} s", ran.err, re.DOTALL)


async def test_an_idempotency_key_holds_from_one_command_to_the_next(shop):
    first, again = [await shop("call", "book", "--idempotency-key", "k") for _ in range(2)]
    assert first.json == again.json != (await shop("call", "book")).json
    assert "Not run again" in again.err


async def test_tools_are_listed_by_role(shop):
    assert "search" not in (await shop("tools", "list")).out
    assert "search" in (await shop("tools", "list", TOOLBUS_ROLES="boss, staff")).out
    listed = (await shop("tools", "list", "--role", "staff", "--json")).json
    assert {tool["name"]: tool["effect"] for tool in listed} == {
        "whoami": "read",
        "search": "read",
        "book": "write",
        "pay": "irreversible",
    }


async def test_an_issued_session_works_where_there_is_no_issuer_key(shop, tmp_path):
    session = (await shop("sessions", "issue", "--tenant", "eu", "--user", "bo", "--tool", "whoami")).out
    flags_win = await shop("call", "whoami", "--user", "cy", TOOLBUS_SESSION=session)
    assert flags_win.json["user"] == "cy"

    del shop.env["TOOLBUS_ISSUER_KEYS"]
    (tmp_path / "session").write_bytes(session.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (await shop("call", "whoami", "--session-file", "session")).json["tenant"] == "eu"
    assert (await shop("call", "whoami", TOOLBUS_SESSION=session)).json["user"] == "bo"
    assert "TOOL_NOT_ALLOWED" in (await shop("call", "book", TOOLBUS_SESSION=session)).err
    shown = await shop("sessions", "show", "--json", TOOLBUS_SESSION=session)
    assert shown.json.items() >= {"tenant": "eu", "kind": "agent", "service": "shell"}.items()

    for arguments, env, cause in [
        (["call", "whoami"], "", "TOOLBUS_ISSUER_KEYS"),
        (["call", "whoami"], session[:200], "does not hold a whole session"),
        (["call", "whoami", "--user", "cy"], session, "TOOLBUS_ISSUER_KEYS"),
        (["call", "whoami", "--session-file", session], "", "takes a file's path"),
        (["call", "whoami", "--session-file", "session", "--role", "boss"], "", "leave out"),
        (["call", "whoami", "--session-id", "other"], session, "--session-id"),
        (["unknown", "list"], session, "--kind operator"),
    ]:
        ran = await shop(*arguments, TOOLBUS_SESSION=env)
        assert (ran.code, cause in ran.err) == (2, True), ran
        assert session[5:40] not in ran.err


@pytest.mark.parametrize(
    ("issuer", "kind", "expected"),
    [
        ("dev", "agent", {"tenant": "dev", "user": "ann"}),
        ("dev", "approver", {"tenant": "dev", "user": "approver"}),
        ("production", "operator", {"tenant": "*", "user": "ann"}),
        ("production", "agent", None),
    ],
)
async def test_only_toolbus_dev_makes_up_a_tenant(shell, tmp_path, issuer, kind, expected):
    keyfiles.create(tmp_path, issuer)
    ran = await shell("sessions", "issue", "--kind", kind, TOOLBUS_ISSUER_KEYS="issuer.json", LOGNAME="ann")
    if expected is None:
        assert (ran.code, "--tenant" in ran.err) == (2, True)
    else:
        shown = await shell("sessions", "show", "--json", TOOLBUS_SESSION=ran.out)
        assert shown.json.items() >= expected.items()


async def test_a_claim_that_cannot_be_signed_names_its_option(shell, tmp_path):
    keyfiles.create(tmp_path, "dev")
    for option, value in [("--service", "a.b"), ("--user", ""), ("--role", "r" * 300), ("--tenant", "")]:
        ran = await shell("sessions", "issue", option, value, TOOLBUS_ISSUER_KEYS="issuer.json")
        assert (ran.code, ran.err.startswith(f"toolbus: {option}: ")) == (2, True), ran
