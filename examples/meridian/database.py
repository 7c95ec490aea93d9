"""Meridian's database. Every query takes the tenant, so no caller can forget it."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any

SCHEMA = """
CREATE TABLE accounts (id TEXT PRIMARY KEY, tenant TEXT, name TEXT, segment TEXT, version INT, delay REAL);
CREATE TABLE notes (account TEXT, text TEXT);
CREATE TABLE employees (tenant TEXT, id TEXT, manager TEXT);
CREATE TABLE expenses (tenant TEXT, employee TEXT, month TEXT, cents INT);
"""
EU, US = "meridian-eu", "meridian-us"
ROWS: dict[str, list[tuple[Any, ...]]] = {
    "accounts": [
        ("acct_eu_1", EU, "Nordlicht Logistik", "mid-market", 3, 0),
        ("acct_eu_slow", EU, "Archivio Lento", "small", 1, 3),  # its delay stands in for a slow backend
        ("acct_eu_big", EU, "Grande Papeterie", "enterprise", 9, 0),
        ("acct_us_204", US, "Cascade Freight", "enterprise", 7, 0),
    ],
    "notes": [
        *(("acct_eu_1", f"Review {number}: on track.") for number in range(1, 8)),
        *(("acct_eu_big", "Minutes of the meeting. " * 30) for _ in range(5)),
        ("acct_us_204", "Renewal at risk over pricing."),
    ],
    "employees": [
        (EU, "emp_1", "emp_3"),
        (EU, "emp_2", "emp_3"),
        (EU, "emp_3", None),
        (US, "emp_1", "emp_2"),
    ],
    "expenses": [
        (EU, "emp_1", "2026-11", 12_050),
        (EU, "emp_1", "2026-11", 4_000),
        (EU, "emp_2", "2026-11", 9_900),
        (US, "emp_1", "2026-11", 77_700),
    ],
}


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.executescript(SCHEMA)
            for table, rows in ROWS.items():
                connection.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows)

    def account(self, tenant: str, account_id: str) -> dict[str, Any] | None:
        rows = self._query("SELECT * FROM accounts WHERE tenant = ? AND id = ?", tenant, account_id)
        if not rows:
            return None
        time.sleep(rows[0]["delay"])
        notes = self._query(
            "SELECT text FROM notes WHERE account = ? ORDER BY rowid DESC LIMIT 5", account_id
        )
        return {**rows[0], "notes": [note["text"] for note in notes]}

    def manages(self, tenant: str, manager: str, employee: str) -> bool:
        sql = "SELECT 1 FROM employees WHERE tenant = ? AND manager = ? AND id = ?"
        return bool(self._query(sql, tenant, manager, employee))

    def expenses(self, tenant: str, employee: str, month: str) -> int:
        sql = "SELECT total(cents) FROM expenses WHERE tenant = ? AND employee = ? AND month = ?"
        return int(self._query(sql, tenant, employee, month)[0][0])

    def _query(self, sql: str, *values: str) -> list[sqlite3.Row]:
        # A connection for each query, since plain handlers run on many threads.
        with closing(sqlite3.connect(self._path)) as connection:
            connection.row_factory = sqlite3.Row
            return connection.execute(sql, values).fetchall()
