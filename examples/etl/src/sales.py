import logging
import os
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pandas


@dataclass
class Report:
    days: pandas.DataFrame
    revenue: Decimal


def find() -> list[str]:
    return sorted(name for name in os.listdir(os.environ["INBOX"]) if name.endswith(".csv"))


def read(name: str) -> pandas.DataFrame:
    path = Path(os.environ["INBOX"], name)
    table = pandas.read_csv(path, usecols=["day", "cents"], dtype={"cents": "int64"})
    table["day"] = pandas.to_datetime(table["day"], format="%Y-%m-%d")
    logging.info("%s has %d sales", name, len(table))
    return table


def total(tables: list[pandas.DataFrame]) -> Report:
    days = pandas.concat(tables).groupby("day", as_index=False)["cents"].sum()
    return Report(days, Decimal(int(days["cents"].sum())).scaleb(-2))


def alert(text: str) -> None:
    """Put the call to your pager here."""
    logging.error(text)
