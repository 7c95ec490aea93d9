"""toolbus keys"""

import shlex
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from toolbus import keyfiles
from toolbus.cli.output import Json, show
from toolbus_schemas import keygen
from toolbus_schemas.keys import ROLES

app = typer.Typer(
    help="Make and rotate keys. A rotation is rotate, promote, retire; hand out the files after each step.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


class Rotatable(StrEnum):
    signing = "signing"
    fleet = "fleet"
    audit = "audit"


Folder = Annotated[Path, typer.Option("--dir", help="The folder with the three key files.")]
Which = Annotated[
    Rotatable, typer.Argument(help="The key: it signs sessions, opens them, or signs the audit log.")
]
_KEYS = Path("keys")


@app.command()
def new(
    folder: Folder = _KEYS,
    issuer: Annotated[
        str, typer.Option(help="The issuer's name, as sessions and audit events show it.")
    ] = "toolbus",
) -> None:
    """Make a key file for each role: issuer, executor and auditor."""
    keyfiles.create(folder, issuer)
    for role in ROLES:
        print(f"TOOLBUS_{role.upper()}_KEYS={keyfiles.path_of(folder.absolute(), role)}")


@app.command("list")
def list_keys(folder: Folder = _KEYS, json: Json = False) -> None:
    """Show each key's id, purpose and status."""
    keys = {key["kid"]: key for document in keyfiles.read(folder).values() for key in document["keys"]}
    show([{"id": kid, "purpose": key["purpose"], "status": key["status"]} for kid, key in keys.items()], json)


@app.command()
def rotate(purpose: Which, folder: Folder = _KEYS) -> None:
    """Step 1: add a key that is accepted but not used yet."""
    _change(folder, keygen.stage, purpose)
    print(f"Staged. Once every role has its new file, run {_command('promote', purpose, folder)}.")


@app.command()
def promote(purpose: Which, folder: Folder = _KEYS) -> None:
    """Step 2: use the new key. The old one is still accepted."""
    _change(folder, keygen.promote, purpose)
    print(f"Promoted. Once the earlier sessions have expired, run {_command('retire', purpose, folder)}.")


@app.command()
def retire(purpose: Which, folder: Folder = _KEYS) -> None:
    """Step 3: stop accepting the old key."""
    _change(folder, keygen.retire, purpose)
    print("Retired.")
    if purpose is Rotatable.audit:
        print("Auditors still accept it, for old events. If it has leaked, delete it from auditor.json too.")


def _command(step: str, purpose: Rotatable, folder: Path) -> str:
    option = "" if folder == _KEYS else f" --dir {shlex.quote(str(folder))}"
    return f"`toolbus keys {step} {purpose}{option}`"


def _change(folder: Path, step: Callable[[keygen.Documents, Any], None], purpose: Rotatable) -> None:
    keyfiles.change(folder, lambda documents: step(documents, purpose.value))
