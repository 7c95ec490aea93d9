"""The distribution, installed outside the checkout with none of the test packages."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.fleet import ROOT
from toolbus.demo import CALLS

UV = Path(sys.executable).parent / "uv"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_beside_an_app_with_its_own_schemas_module(tmp_path, source):
    if source == "wheel":
        subprocess.run([UV, "build", "--quiet", "--out-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"toolbus @ git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    subprocess.run([UV, "pip", "install", "--quiet", "--python", python, package], check=True, cwd=tmp_path)
    for name in ("schemas", "executor", "consumers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the app\\'s own module was imported')")

    printed = subprocess.check_output([python, "-m", "toolbus", "demo"], cwd=tmp_path, text=True)

    assert "Nordlicht Logistik" in printed
    assert "Cascade" not in printed
    assert (
        printed.count("audit  tenant=meridian-eu") == printed.count("process toolbus.results") == len(CALLS)
    )
    assert printed.count("execute_tool") == 4
