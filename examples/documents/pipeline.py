import os
import re
import zlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx
import numpy

import levada

API_URL = os.environ.get("API_URL")
# The calls of an instance share its connections.
client = httpx.AsyncClient(timeout=20)


@dataclass
class Summary:
    name: str
    text: str


@cache
def model() -> Any:
    """Loaded once in each instance. It has a random vector for each word; put your own here."""
    return numpy.random.default_rng(0).standard_normal((20_000, 128), "f4")


def embed(texts: list[bytes]) -> Any:
    """Gives a unit vector for each text. The array reaches the next step in shared memory."""
    weights = model()
    vectors = numpy.zeros((len(texts), weights.shape[1]), "f4")
    for vector, text in zip(vectors, texts):
        for word in re.findall(r"\w+", text.decode(errors="replace").lower()):
            vector += weights[zlib.crc32(word.encode()) % len(weights)]
    return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)


async def summarise(name: str, text: bytes) -> Summary:
    if API_URL is None:
        return Summary(name, text.decode(errors="replace").partition(".")[0][:200])
    response = await client.post(API_URL, content=text)
    if response.status_code == 429:
        raise levada.Retry(after=float(response.headers.get("Retry-After", 1)))
    return Summary(name, response.raise_for_status().text)


def index(batches: list[Any], summaries: list[Summary]) -> dict[str, Any]:
    vectors = numpy.concatenate(batches)
    likeness = vectors @ vectors.T
    numpy.fill_diagonal(likeness, -1)
    entries = [
        {"name": summary.name, "summary": summary.text, "nearest": summaries[nearest].name}
        for summary, nearest in zip(summaries, likeness.argmax(axis=1))
    ]
    return {"documents": entries, "vectors": vectors}
