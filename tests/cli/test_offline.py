"""Help, usage errors, and the commands that connect to nothing."""

import errno
import io
import os
import subprocess
import sys
from importlib import import_module

import pytest
import typer

from toolbus.cli import COMMANDS
from toolbus.cli.output import show_one
from toolbus.local.ports import free_port


@pytest.mark.parametrize("name", COMMANDS)
async def test_every_command_explains_itself_and_refuses_bad_usage(shell, name):
    top = typer.main.get_command(import_module(f"toolbus.cli.{name}").app)
    below = [((name, word), command) for word, command in getattr(top, "commands", {}).items()]
    for words, command in [((name,), top), *below]:
        helped = await shell(*words, "--help")
        assert (helped.code, f"toolbus {' '.join(words)}" in helped.out) == (0, True)
        assert command.help
        assert [option.name for option in command.params if not option.help] == []
        assert (await shell(*words, "--no-such-option")).code == 2


def test_help_imports_nothing_heavy():
    names = ("call", "tools", "sessions", "approvals", "unknown", "switches", "doctor", "run", "topics")
    program = f"import sys, {', '.join(f'toolbus.cli.{name}' for name in names)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not {"pydantic", "redis", "aiokafka", "opentelemetry"} & set(loaded.stdout.split())


@pytest.mark.parametrize(
    "words",
    [
        "call whoami",
        "tools list",
        "approvals list",
        "unknown list",
        "switches list",
        "topics apply",
        "doctor",
    ],
)
async def test_no_settings_exit_with_2_and_no_kafka_with_1(shell, words):
    unset = await shell(*words.split())
    assert (unset.code, "toolbus dev" in unset.err) == (2, True)

    await shell("keys", "new", "--issuer", "dev")
    shell.env = {"TOOLBUS_ISSUER_KEYS": "keys/issuer.json", "TOOLBUS_KAFKA": f"127.0.0.1:{free_port()}"}
    down = await shell(*words.split())
    assert (down.code, "Cannot use Kafka at 127.0.0.1" in down.out + down.err) == (1, True)
    misspelt = await shell(*words.split(), TOOLBUS_FLET="x")
    assert (misspelt.code, "Did you mean TOOLBUS_FLEET?" in misspelt.err) == (2, True)


def test_an_ascii_locale_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii", write_through=True))
    show_one({"user": "Zoë", "args": {"to": "Zoë"}}, as_json=False)
    assert raw.getvalue() == b'user  Zo\\xeb\nargs  {"to": "Zo\\u00eb"}\n'


async def test_tools_check_shows_policy_and_flags_loose_schemas(shell):
    ran = await shell("tools", "check", "tests.cli.shop:tools")
    assert ran.code == 1
    for said in ("always: boss", "10 in 60 s by user", "search.example.com", "search: has no description"):
        assert said in ran.out
    tools = (await shell("tools", "check", "tests.cli.shop:tools", "--json")).json
    assert {tool["name"]: tool["findings"] for tool in tools if tool["findings"]} == {
        "search": [
            "has no description",
            "query: has no description",
            "query: is a string of any length; set maxLength",
        ]
    }
    assert (await shell("tools", "check", "examples.meridian.tools:tools")).code == 0


async def test_tools_check_flags_a_mounted_tool_without_a_pin(shell, tmp_path):
    (tmp_path / "unpinned.py").write_text(
        "from toolbus import Toolbox\ntools = Toolbox()\n"
        "tools.mount('tracker', tools={'find': {'effect': 'read', 'roles': []}}, url='http://127.0.0.1:1')\n"
    )
    ran = await shell("tools", "check", "unpinned:tools")
    assert (ran.code, "toolbus mcp accept" in ran.out) == (1, True), ran


async def test_a_toolbox_that_cannot_be_loaded_is_one_line(shell, tmp_path):
    (tmp_path / "needy.py").write_text("\nimport absent_library\n")
    (tmp_path / "garbled.py").write_text("def (\n")
    for target, cause in [
        ("needy:tools", f"No module named 'absent_library' ({tmp_path / 'needy.py'}, line 2)"),
        ("garbled:tools", "(garbled.py, line 1)"),
        ("absent:tools", "There is no module absent"),
        ("needy.py", "MODULE:TOOLBOX"),
        ("tests.cli.shop:box", "It has: tools."),
    ]:
        ran = await shell("tools", "check", target)
        assert (ran.code, ran.err.count("\n"), cause in ran.err) == (2, 1, True), ran


async def test_a_rotation_keeps_a_key_files_owner_mode_and_link(shell, tmp_path):
    await shell("keys", "new")
    link, target = tmp_path / "keys/executor.json", tmp_path / "mounted.json"
    link.rename(target)
    link.symlink_to(target)
    target.chmod(0o640)
    owner = (65532, 65532) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(target, *owner)
    before = target.read_text()

    assert (await shell("keys", "rotate", "signing")).code == 0
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o640)
    assert (target.stat().st_uid, target.stat().st_gid) == owner
    assert target.read_text() != before


async def test_a_full_disk_is_one_line_and_no_traceback(shell, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    await shell("keys", "new")
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", full)
        ran = await shell("keys", "list", "--json")
    assert (ran.code, ran.err) == (1, "toolbus: Cannot write the output: No space left on device.\n")


async def test_keys_are_private_never_overwritten_and_rotate_in_order(shell, tmp_path):
    assert (await shell("keys", "new")).code == 0
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "keys").iterdir()} == {0o600}
    before = (await shell("keys", "list", "--json")).json
    for refused in (["new"], ["promote", "signing"], ["retire", "signing"], ["list", "--dir", "absent"]):
        assert (await shell("keys", *refused)).code == 2
    assert (await shell("keys", "list", "--json")).json == before

    for step, statuses in [
        ("rotate", ["active", "staged"]),
        ("promote", ["old", "active"]),
        ("retire", ["active"]),
    ]:
        assert (await shell("keys", step, "signing")).code == 0
        keys = (await shell("keys", "list", "--json")).json
        assert [key["status"] for key in keys if key["purpose"] == "signing"] == statuses


async def test_a_rotation_says_which_folder_it_needs(shell):
    await shell("keys", "new", "--dir", "my keys")

    assert "--dir" in (await shell("keys", "rotate", "signing")).err
    assert (
        "promote signing --dir 'my keys'`"
        in (await shell("keys", "rotate", "signing", "--dir", "my keys")).out
    )


async def test_a_rotation_that_cannot_be_written_changes_no_file(shell, tmp_path, monkeypatch):
    await shell("keys", "new")
    before = {file: file.read_bytes() for file in (tmp_path / "keys").iterdir()}
    written = []

    def full_at_the_second(_):
        if written:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(1)

    monkeypatch.setattr(os, "fsync", full_at_the_second)
    assert "No space left" in (await shell("keys", "rotate", "signing")).err
    assert {file: file.read_bytes() for file in (tmp_path / "keys").iterdir()} == before


async def test_a_key_that_a_role_lacks_is_not_promoted(shell, tmp_path):
    await shell("keys", "new")
    executor = tmp_path / "keys/executor.json"
    stale = executor.read_bytes()
    await shell("keys", "rotate", "signing")
    executor.write_bytes(stale)

    assert "executor.json lacks the staged signing key" in (await shell("keys", "promote", "signing")).err


async def test_an_audit_key_is_retired_once_and_auditors_keep_it(shell):
    for step in (["new"], ["rotate", "audit"], ["promote", "audit"]):
        await shell("keys", *step)

    assert "Auditors still accept it" in (await shell("keys", "retire", "audit")).out
    assert "no old audit key" in (await shell("keys", "retire", "audit")).err
