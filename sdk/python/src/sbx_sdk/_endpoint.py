"""Where the server is, and how to prove oneself to it."""

import ipaddress
import os
import subprocess
import weakref
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from . import errors

_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", -1),
    # A host that has vanished sends no reset.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_LOCAL: list[tuple[str, int | str]] = [
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Target:
    address: str
    options: list[tuple[str, int | str]]
    tls: grpc.ChannelCredentials | None = None


class Endpoint:
    def __init__(
        self, address: str | None, token: str | None, tls_ca: str | os.PathLike[str] | None
    ) -> None:
        self._address = (address or os.environ.get("SBX_SERVER", "")).strip()
        self._tls_ca = tls_ca or os.environ.get("SBX_TLS_CA")
        token = (token or os.environ.get("SBX_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise errors.Invalid("that is no token", hint="`sbx token create` makes one")
        self.headers = (("authorization", f"Bearer {token}"),) if token else ()
        self.is_local = not self._address
        self._dirs: dict[Path, int] = {}

    def find(self) -> Target:
        """With no address, this starts the local store's server if none is running."""
        if self.is_local:
            return self._socket(_start_server())
        if self._address.startswith("unix:"):
            return Target(self._address, _OPTIONS + _LOCAL)
        try:
            url = urlsplit(self._address if "://" in self._address else f"//{self._address}")
            if not (url.hostname and url.port and url.scheme in ("", "http", "https")):
                raise ValueError
        except ValueError:
            hint = "give HOST:PORT, https://HOST:PORT or unix:PATH"
            raise errors.Invalid(f"{self._address!r} is no address", hint=hint) from None
        if url.scheme != "https" and not self._tls_ca and _is_loopback(url.hostname):
            return Target(url.netloc, _OPTIONS + _LOCAL)
        if url.scheme == "http":
            raise errors.Invalid("a token may not cross the network without TLS", hint="use https")
        roots = Path(self._tls_ca).read_bytes() if self._tls_ca else None
        return Target(url.netloc, _OPTIONS, grpc.ssl_channel_credentials(roots))

    def _socket(self, path: Path) -> Target:
        # A socket's address has 107 bytes at most, and a store's path may have more.
        if path.parent not in self._dirs:
            self._dirs[path.parent] = os.open(path.parent, os.O_PATH)
            weakref.finalize(self, os.close, self._dirs[path.parent])
        short = f"unix:/proc/self/fd/{self._dirs[path.parent]}/{path.name}"
        return Target(short, _OPTIONS + _LOCAL)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _start_server() -> Path:
    program = os.environ.get("SBX_BINARY", "sbx")
    try:
        done = subprocess.run(
            [program, "serve", "--start"], stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError as error:
        hint = "install sbx, name it in SBX_BINARY, or give a server's address"
        raise errors.SbxError(f"cannot run {program!r}: {error.strerror}", hint=hint) from None
    if done.returncode != 0:
        raise errors.SbxError(done.stderr.decode(errors="replace").strip())
    return Path(os.fsdecode(done.stdout.removesuffix(b"\n")))
