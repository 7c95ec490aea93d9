"""`toolbus dead`: records that could not be decoded or authenticated."""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from toolbus.cli.audit import Json, Since, moment
from toolbus.cli.failures import BAD_USAGE, fail
from toolbus.cli.output import say

if TYPE_CHECKING:
    from toolbus_schemas.events import DeadLetter

app = typer.Typer(
    help="Inspect records of the calls topic that could not be decoded or authenticated.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


@app.command("list")
def list_letters(
    reason: Annotated[str | None, typer.Option(help="Only this reason, such as bad_signature.")] = None,
    since: Since = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many, the latest.")] = 100,
    as_json: Json = False,
) -> None:
    """List dead letters, oldest first. With --json, each is one line."""
    import uvloop

    from toolbus_consumers.dead import MEANINGS, latest, letters, place
    from toolbus_consumers.search import iso, table
    from toolbus_schemas.settings import KafkaSettings
    from toolbus_schemas.text import visible

    if reason is not None and reason.lower() not in MEANINGS:
        fail(f"--reason is one of {', '.join(MEANINGS)}.", BAD_USAGE)

    every = letters(KafkaSettings.load(), moment(since))
    found, count = uvloop.run(latest(every, reason and reason.lower(), limit))
    if not found:
        print("No dead letter matches.", file=sys.stderr)
    elif as_json:
        print(*map(_json, found), sep="\n")
    else:
        rows = [(iso(o["time"]), visible(place(o)), visible(o["reason"]), str(o["size"])) for o in found]
        say("\n".join(table([("TIME", "RECORD", "REASON", "BYTES"), *rows])))
    if count > limit:
        print(f"These are the latest {limit} of {count}. Raise --limit for more.", file=sys.stderr)


@app.command()
def show(
    record: Annotated[str, typer.Argument(help="TOPIC:PARTITION:OFFSET as listed, or PARTITION:OFFSET.")],
    as_json: Json = False,
) -> None:
    """Show why one record is dead, and its first bytes. Exits with 1 if there is no such letter."""
    from contextlib import aclosing

    import uvloop

    from toolbus_consumers.dead import letters, meaning, place
    from toolbus_consumers.search import iso, table
    from toolbus_schemas import topics
    from toolbus_schemas.settings import KafkaSettings
    from toolbus_schemas.text import visible

    if not re.fullmatch(r"(.+:)?[0-9]+:[0-9]+", record):
        fail(
            f'"{visible(record)}" is not a record: write TOPIC:PARTITION:OFFSET or PARTITION:OFFSET.',
            BAD_USAGE,
        )
    settings = KafkaSettings.load()

    async def find() -> DeadLetter | None:
        async with aclosing(letters(settings)) as found:
            async for letter in found:
                if place(letter) in (record, f"{topics.calls(settings.fleet)}:{record}"):
                    return letter
        return None

    letter = uvloop.run(find())
    if letter is None:
        fail(f"There is no dead letter for {visible(record)}. `toolbus dead list` shows those that are kept.")
    rows = [
        ("record", visible(place(letter))),
        ("time", iso(letter["time"])),
        ("reason", ": ".join(filter(None, (visible(letter["reason"]), meaning(letter))))),
        ("bytes", str(letter["size"])),
        ("starts", repr(letter["excerpt"])[1:]),
    ]
    say(_json(letter) if as_json else "\n".join(table(rows)))


def _json(letter: DeadLetter) -> str:
    from toolbus_consumers.dead import meaning, place
    from toolbus_consumers.ocsf import line

    shown = {
        "record": place(letter),
        **letter,
        "excerpt": letter["excerpt"].hex(),
        "meaning": meaning(letter),
    }
    return line(shown).decode()
