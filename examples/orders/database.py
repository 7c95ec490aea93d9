"""The shop's database. Every query takes the tenant, so no caller can forget it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SHOP = "acme"
SCHEMA = """
CREATE TABLE IF NOT EXISTS products (tenant TEXT, sku TEXT, name TEXT, cents INT, PRIMARY KEY (tenant, sku));
CREATE TABLE IF NOT EXISTS orders (
    tenant TEXT, id TEXT, customer TEXT, sku TEXT, status TEXT, paid_cents INT, PRIMARY KEY (tenant, id)
);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, tenant TEXT, order_id TEXT, cents INT);

INSERT OR IGNORE INTO products VALUES
    ('acme', 'mug', 'Enamel mug', 1800),
    ('acme', 'kettle', 'Camping kettle', 5000),
    ('acme', 'tent', 'Camping tent', 24900),
    ('globex', 'stove', 'Camping stove', 7500);
INSERT OR IGNORE INTO orders VALUES
    ('acme', 'ord_1', 'ada', 'mug', 'placed', 1800),
    ('acme', 'ord_2', 'ada', 'kettle', 'delivered', 5000),
    ('acme', 'ord_3', 'ada', 'tent', 'delivered', 24900),
    ('acme', 'ord_4', 'ben', 'tent', 'delivered', 24900),
    ('globex', 'ord_5', 'ada', 'stove', 'delivered', 7500);
"""


@dataclass
class Transaction:
    connection: sqlite3.Connection
    tenant: str

    def order(self, order_id: str) -> dict[str, Any] | None:
        rows = self._run(
            """SELECT *, (
                SELECT ifnull(sum(cents), 0) FROM refunds WHERE tenant = :tenant AND order_id = :id
            ) AS refunded_cents FROM orders WHERE tenant = :tenant AND id = :id""",
            id=order_id,
        )
        return rows[0] if rows else None

    def products(self, text: str) -> list[dict[str, Any]]:
        sql = "SELECT * FROM products WHERE tenant = :tenant AND instr(lower(name), lower(:text))"
        return self._run(f"{sql} ORDER BY name LIMIT 10", text=text)

    def cancel(self, order_id: str) -> None:
        self._run("UPDATE orders SET status = 'cancelled' WHERE tenant = :tenant AND id = :id", id=order_id)

    def add_refund(self, key: str, order_id: str, cents: int) -> None:
        self._run(
            "INSERT INTO refunds VALUES (:key, :tenant, :id, :cents)", key=key, id=order_id, cents=cents
        )

    def refund(self, key: str) -> dict[str, Any] | None:
        rows = self._run("SELECT * FROM refunds WHERE tenant = :tenant AND key = :key", key=key)
        return rows[0] if rows else None

    def _run(self, sql: str, **values: str | int) -> list[dict[str, Any]]:
        return [dict(row) for row in self.connection.execute(sql, {"tenant": self.tenant, **values})]


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(SCHEMA)

    @contextmanager
    def transaction(self, tenant: str, *, write: bool = False) -> Iterator[Transaction]:
        """Commits at the end of the block. An exception rolls it back."""
        # A connection for each, since plain handlers run on many threads.
        with closing(sqlite3.connect(self._path)) as connection, connection:
            connection.row_factory = sqlite3.Row
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield Transaction(connection, tenant)
