import numpy
import pandas


def make(rows: int, first: int) -> pandas.DataFrame:
    ids = numpy.arange(first, first + rows)
    return pandas.DataFrame({"id": ids, "price": ids * 0.5, "shop": ids % 7, "day": ids % 365})


def total(table: pandas.DataFrame) -> int:
    return int(table["id"].sum())
