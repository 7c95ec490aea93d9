"""The `toolbus` command in this process, which spares each test a second of imports."""

import asyncio
import io
import json
import os
import sys
from typing import NamedTuple

import pytest

from toolbus.cli import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def shell(monkeypatch, capsys, tmp_path):
    """`await shell("tools", "list", NAME=value)`, in an empty folder, with the settings of `shell.env`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in os.environ:
        if name.startswith("TOOLBUS_"):
            monkeypatch.delenv(name)

    def exit_code():
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    async def run(*arguments, input=b"", **env):
        with monkeypatch.context() as patch:
            for name, value in (run.env | env).items():
                patch.setenv(name, str(value))
            patch.setattr(sys, "argv", ["toolbus", *arguments])
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input)))
            capsys.readouterr()
            return Ran(await asyncio.to_thread(exit_code), *capsys.readouterr())

    run.env = {}
    return run
