"""A file in the home folder stands in for the payment and shipping services."""

import os
import sqlite3

import levada

ledger = sqlite3.connect(os.path.expanduser("~/levada-orders.db"), isolation_level=None)
ledger.execute("CREATE TABLE IF NOT EXISTS entries (key PRIMARY KEY, run, what, amount)")


class OutOfStock(Exception):
    pass


def enter(what: str, amount: float) -> str:
    """A call may be made twice, but keeps its `call_id`."""
    context = levada.context()
    entry = (context.call_id, context.run_id, what, amount)
    ledger.execute("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?)", entry)
    return context.call_id


def charge(amount: float) -> str:
    return enter("charge", amount)


def ship(item: str) -> dict[str, str]:
    if item == "unicorn":
        raise OutOfStock(item)
    return {"shipped": item, "tracking": enter("ship", 0)}


def refund() -> str:
    """Gives back what the ledger shows, as a charge that timed out may have gone through."""
    query = "SELECT total(amount) FROM entries WHERE run = ?"
    (paid,) = ledger.execute(query, [levada.context().run_id]).fetchone()
    return enter("refund", -paid)
