"""Values made from a seed. The function that takes one makes it again, and compares."""

import datetime as dt
import enum
import random
import uuid
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Optional

import numpy
import pandas
import polars
import polars.testing
import pyarrow
import pydantic

DTYPES = ["?", "i1", ">i2", "<u4", "i8", "f2", ">f4", "f8", "c16", "S5", "U3", "M8[ns]", "m8[s]"]
DTYPES += [[("x", "f4"), ("é", "i2", (2,))], numpy.dtype("i1,f8", align=True)]


class Colour(enum.Enum):
    RED = "red"
    TWO = 2


class Line(pydantic.BaseModel):
    price: Decimal
    at: dt.datetime
    note: Optional[str] = pydantic.Field(None, alias="Note")
    data: bytes


@dataclass
class Order:
    id: uuid.UUID
    day: dt.date
    time: dt.time
    wait: dt.timedelta
    colour: Colour
    tags: set[str]
    pair: tuple[int, Decimal]
    by_day: dict[dt.date, list[Line]]
    parts: list["Order"] = field(default_factory=list)


def order(rng, depth=0):
    zone = rng.choice([None, dt.timezone.utc, dt.timezone(dt.timedelta(minutes=-210))])
    span = dt.timedelta(microseconds=rng.randrange(10**15))
    at = dt.datetime(1999, 1, 1, tzinfo=zone) + span
    price = Decimal(rng.randrange(-(10**20), 10**20)).scaleb(-rng.randrange(9))
    lines = [
        Line(price=price, at=at, Note=rng.choice([None, "é\n"]), data=rng.randbytes(size))
        for size in rng.sample([0, 3, 100_000], rng.randrange(3))
    ]
    return Order(
        id=uuid.UUID(int=rng.getrandbits(128)),
        day=at.date(),
        time=at.timetz(),
        wait=span * rng.choice([1, -1]),
        colour=rng.choice(list(Colour)),
        tags=set(rng.sample("abcé", rng.randrange(4))),
        pair=(rng.getrandbits(63), price),
        by_day={at.date(): lines},
        parts=[order(rng, depth + 1) for _ in range(rng.randrange(3 - depth))],
    )


def array(rng):
    dtype = numpy.dtype(rng.choice(DTYPES))
    shape = [rng.choice([0, 1, 2, 3, 7, 40]) for _ in range(rng.randint(1, 3))]
    count = int(numpy.prod(shape))
    made = numpy.zeros(count, dtype)
    numbers = numpy.arange(count) * rng.randrange(1, 9) % 100
    for part in [made[name].T for name in dtype.names] if dtype.names else [made]:
        part[...] = numbers.astype(part.dtype)
    made = made.reshape(shape)
    return rng.choice([made, made.T, made[::-1], made[..., ::2], numpy.asfortranarray(made)])


def frame(rng):
    rows = rng.choice([0, 1, 5, 20_000])
    numbers = numpy.arange(rows) * rng.randrange(1, 9)
    times = pandas.to_datetime(numbers, unit="s")

    def with_nulls(values, dtype):
        return pandas.array([None if n % 3 == 1 else it for n, it in enumerate(values)], dtype)

    columns = {
        "int": numbers,
        "float": numpy.where(numbers % 4, numbers / 3, numpy.nan),
        "nullable": with_nulls(numbers, "Int32"),
        "flag": with_nulls(numbers % 2 == 0, "boolean"),
        "é": with_nulls([f"é{n}" for n in numbers], "string"),
        "zoned": times.tz_localize("UTC").tz_convert("Europe/Lisbon"),
        "span": pandas.to_timedelta(numbers, unit="ms"),
        "kind": pandas.Categorical.from_codes(numbers % 3 - 1, ["b", "a", "unused"], ordered=True),
    }
    columns["third"] = (numbers / 3).astype("f4")
    names = rng.choice([rng.sample(list(columns), 4), ["int", rng.choice(["float", "third"])]])
    made = pandas.DataFrame({name: columns[name] for name in names})
    both = pandas.MultiIndex.from_arrays([numbers % 2, numbers], names=["odd", None])
    made.index = rng.choice([made.index, pandas.Index(numbers, name="n"), times, both])
    return made


def make(seed):
    rng = random.Random(seed)
    typed, arrays, table = order(rng), [array(rng) for _ in range(4)], frame(rng)
    arrow = pyarrow.Table.from_pandas(table, preserve_index=False)
    tables = {"table": table, "arrow": arrow, "polar": polars.from_arrow(arrow)}
    return {"typed": typed, "arrays": arrays, "as_polars": arrow, **tables}


def check(seed, typed: Order, arrays, table, arrow, polar, as_polars: polars.DataFrame):
    made = make(seed)
    assert typed == made["typed"], (seed, typed)
    assert len(arrays) == len(made["arrays"])
    for got, wanted in zip(arrays, made["arrays"]):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (seed, got, wanted)
        assert (got == wanted).all(), (seed, got, wanted)
    pandas.testing.assert_frame_equal(table, made["table"], obj=f"the table of seed {seed}")
    assert arrow.equals(made["arrow"]), seed
    for each in (polar, as_polars):
        polars.testing.assert_frame_equal(each, made["polar"])
    # A function may change the table that it was given.
    table.iloc[:1, 0] = table.iloc[-1:, 0].array
    return seed
