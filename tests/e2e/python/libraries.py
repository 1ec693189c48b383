"""Libraries that keep connections, workers and temporary files from one call to the next."""

import http.server
import tempfile
import threading

import httpx
import joblib
import numpy
import sqlalchemy
from tqdm import tqdm

connections = set()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        connections.add(self.client_address)
        self.send_response(204)
        self.end_headers()


server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{server.server_port}"
client = httpx.AsyncClient(base_url=url, trust_env=False, limits=httpx.Limits(keepalive_expiry=99))
engine = sqlalchemy.create_engine(f"sqlite:///{tempfile.mkdtemp()}/db")
memory = joblib.Memory(tempfile.mkdtemp(), verbose=0)


def total(numbers):
    return numbers.sum()


@memory.cache
def double(n):
    return 2 * n


async def f():
    for _ in tqdm(range(3)):
        (await client.get("/")).raise_for_status()
    with engine.begin() as database:
        database.exec_driver_sql("CREATE TABLE IF NOT EXISTS calls (n)")
        database.exec_driver_sql("INSERT INTO calls VALUES (1)")
        rows = database.exec_driver_sql("SELECT count(*) FROM calls").scalar()
    sums = joblib.Parallel(2)(joblib.delayed(total)(numpy.ones(1_000_000)) for _ in range(2))
    return {"rows": rows, "connections": len(connections), "sums": sums, "cached": double(2)}
