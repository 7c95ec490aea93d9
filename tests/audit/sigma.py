"""Running the Sigma rules: pySigma turns each into SQL, and SQLite runs it over OCSF events."""

import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

from sigma.backends.sqlite import sqliteBackend
from sigma.collection import SigmaCollection

from toolbus_consumers.search import iso

RULES = sorted((Path(__file__).parents[2] / "deploy/sigma").glob("*.yml"))
COLUMNS = [
    "class_uid",
    "status_code",
    "metadata.uid",
    "metadata.log_name",
    "metadata.tenant_uid",
    "metadata.product.name",
    "actor.user.uid",
    "unmapped.args_hash",
    "unmapped.effect",
]


@cache
def query(path):
    [sql] = sqliteBackend().convert(SigmaCollection.from_yaml(path.read_text()))
    return sql.replace("<TABLE_NAME>", "logs")


def field(document, name):
    for part in name.split("."):
        document = (document or {}).get(part)
    return document


def fired(documents):
    """The names of the rules that match."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"CREATE TABLE logs (timestamp, {', '.join(f'`{name}`' for name in COLUMNS)})")
        rows = [[iso(one["time"]), *(field(one, name) for name in COLUMNS)] for one in documents]
        db.executemany(f"INSERT INTO logs VALUES (?{', ?' * len(COLUMNS)})", rows)
        return {path.stem for path in RULES if db.execute(query(path)).fetchall()}
