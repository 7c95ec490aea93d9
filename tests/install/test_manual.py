"""The README's and the manual's examples, run as a new user would."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fleet import ROOT, until

TOOLBUS = Path(sys.executable).parent / "toolbus"
ENV = {name: value for name, value in os.environ.items() if not name.startswith(("TOOLBUS_", "OTEL_"))}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
async def test_the_readme_prints_what_it_says_and_dev_leaves_nothing_behind(tmp_path, ending):
    (tmp_path := tmp_path / "issue #12").mkdir()
    for code in blocks("README.md", "python"):
        (tmp_path / code.splitlines()[0].removeprefix("# ")).write_text(code)
    env_file, command = tmp_path / ".toolbus/env", [TOOLBUS, "dev", "shop:tools"]
    fleet = "toolbus" if ending == signal.SIGINT else "shop"
    dev = subprocess.Popen(
        command, cwd=tmp_path, env=ENV | ({"TOOLBUS_FLEET": fleet} if fleet == "shop" else {})
    )
    try:
        await until(lambda: env_file.exists() or dev.poll() is not None, 200)
        settings = dict(line.split("=", 1) for line in env_file.read_text().splitlines())

        printed = subprocess.check_output([sys.executable, "agent.py"], cwd=tmp_path, env=ENV, text=True)
        second = subprocess.run(command, cwd=tmp_path, env=ENV, capture_output=True, text=True, timeout=60)

        assert ([printed], settings["TOOLBUS_FLEET"]) == (blocks("README.md", "text"), fleet)
        assert (second.returncode, "already" in second.stderr, env_file.exists()) == (1, True, True)
        dev.send_signal(ending)
        status = dev.wait(60)
    finally:
        dev.kill()

    await until(lambda: not listening(settings["TOOLBUS_KAFKA"]) and not listening(settings["TOOLBUS_REDIS"]))
    if ending == signal.SIGINT:
        assert (status, env_file.exists()) == (0, False)


@pytest.mark.parametrize("page", ["docs/tools.md", "docs/governance.md"])
def test_the_manuals_example_holds(page, tmp_path):
    (code,) = blocks(page, "python")
    (tmp_path / "example.py").write_text(code)

    assert subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=ENV).returncode == 0


def test_the_manuals_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]

    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
