"""HTTP to a cluster, which is found and recognised as the command line does it."""

from __future__ import annotations

import hashlib
import http.client
import json
import os
import socket
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

_DEFAULT_URL = "http://127.0.0.1:7400"
_MEMBER_NAME = "member.levada"
_PINNED = ["http/1.1", "levada-pin"]
_TIMEOUT_SECONDS = 90
_PROBE_SECONDS = 2
_MOST_REDIRECTS = 3


class RequestFailed(Exception):
    """The cluster refused a request. `status` is HTTP's."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail

    def __str__(self) -> str:
        return f"{self.detail} ({self.status})"


class Connection:
    def __init__(self, url: str | None, token: str | None) -> None:
        url = url or os.environ.get("LEVADA_URL")
        token = (token or os.environ.get("LEVADA_TOKEN", "")).strip()
        logins = {} if url and token.startswith("lv1.") else _saved_logins()
        self.url = (url or logins.get("current") or _DEFAULT_URL).rstrip("/")
        saved = _login_for(self.url, logins)
        # These stand in for a saved URL that does not answer, if the token goes there as safely.
        others = [] if url else saved.get("controllers", [])
        schemes = ("https:", self.url.split("/")[0])
        self._others: list[str] = [it for it in others if it.startswith(schemes)]
        self._token = token or saved.get("token", "")
        self._pin = token.split(".")[2] if token.startswith("lv1.") else saved.get("pin")
        authority = os.environ.get("LEVADA_CA")
        self._root = ssl.PEM_cert_to_DER_cert(Path(authority).read_text()) if authority else None

    def request(
        self, method: str, path: str, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> bytes:
        url = urlsplit(self._answering() + path)
        encoded = {name: value.encode() for name, value in (headers or {}).items()}
        encoded["Authorization"] = f"Bearer {self._token}".encode()
        for _ in range(_MOST_REDIRECTS):
            connection = self._connect(url)
            try:
                connection.request(method, f"{url.path}?{url.query}".rstrip("?"), body, encoded)
                response = connection.getresponse()
                answer = response.read()
            finally:
                connection.close()
            moved = urlsplit(response.headers.get("Location", ""))
            # The controller names an agent. The token goes there only as safely as it came here.
            if response.status != 307 or moved.scheme not in ("https", url.scheme):
                break
            url = moved
        if response.status >= 300:
            raise RequestFailed(response.status, _detail(answer))
        return answer

    def _answering(self) -> str:
        """Returns the URL, or that of another controller if nothing listens there."""
        for other in [self.url, *self._others] if self._others else []:
            url = urlsplit(other)
            try:
                socket.create_connection((url.hostname, url.port or 443), _PROBE_SECONDS).close()
            except OSError:
                continue
            self.url = other
            break
        return self.url

    def _connect(self, url: SplitResult) -> http.client.HTTPConnection:
        host = url.hostname or ""
        if url.scheme == "http":
            return http.client.HTTPConnection(host, url.port, timeout=_TIMEOUT_SECONDS)
        connection = http.client.HTTPSConnection(host, url.port, timeout=_TIMEOUT_SECONDS)
        if self._root or self._pin:
            self._root = self._root or self._find_root((host, connection.port))
            connection.sock = _handshake((host, connection.port), self._root)
        return connection

    def _find_root(self, address: tuple[str, int]) -> bytes:
        """Picks the certificate that the token names from those that the server shows."""
        with _handshake(address, None) as unverified:
            shown = getattr(getattr(unverified, "_sslobj", None), "get_unverified_chain", None)
            if shown is None:
                raise ssl.SSLError("before Python 3.10, set LEVADA_CA to the cluster's ca.pem")
            chain = [ssl.PEM_cert_to_DER_cert(each.public_bytes()) for each in shown()]
        for certificate in chain:
            if hashlib.sha256(certificate).hexdigest()[:32] == self._pin:
                return certificate
        raise ssl.SSLCertVerificationError(f"{address[0]} belongs to another cluster")


def _handshake(address: tuple[str, int], root: bytes | None) -> ssl.SSLSocket:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(_PINNED)
    if root:
        context.load_verify_locations(cadata=root)
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    plain = socket.create_connection(address, _TIMEOUT_SECONDS)
    return context.wrap_socket(plain, server_hostname=_MEMBER_NAME)


def _saved_logins() -> dict[str, Any]:
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    try:
        return dict(json.loads(Path(config, "levada/logins.json").read_bytes())["contents"])
    except FileNotFoundError:
        return {}


def _login_for(url: str, logins: dict[str, Any]) -> dict[str, Any]:
    by_url = logins.get("by_url", {})
    own = by_url.get(url) or by_url.get(url.replace("//localhost:", "//127.0.0.1:"))
    # A pin lets the token reach its own cluster alone, at whichever address.
    current = by_url.get(logins.get("current"), {})
    return dict(own or (current if current.get("pin") and url.startswith("https:") else {}))


def _detail(problem: bytes) -> str:
    try:
        return str(json.loads(problem)["detail"])
    except (ValueError, KeyError, TypeError):
        return problem.decode(errors="replace")[:500]
