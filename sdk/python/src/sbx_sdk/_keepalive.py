"""Telling the server that sandboxes still have a client, so that they do not expire."""

import contextlib
import threading
import time
import weakref

from . import api, errors
from ._endpoint import Endpoint
from ._sync.connection import Connection

_BEATS_IN_A_TIMEOUT = 4


class Claim:
    """A sandbox is kept alive for as long as this is referred to."""

    def __init__(self, scope: api.Scope, timeout: float) -> None:
        self.scope, self.interval = scope, timeout / _BEATS_IN_A_TIMEOUT
        self.due = time.monotonic() + self.interval


class Keepalive:
    """It has a thread and a connection of its own, so that a blocked event loop ends nothing."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        self._changed = threading.Condition()
        self._is_running = False

    def claim(self, scope: api.Scope, timeout: float) -> Claim:
        claim = Claim(scope, timeout)
        with self._changed:
            self._claims.add(claim)
            self._changed.notify()
            if not self._is_running:
                threading.Thread(target=self._run, name="sbx keepalive", daemon=True).start()
                self._is_running = True
        return claim

    def close(self) -> None:
        with self._changed:
            self._claims.clear()
            self._changed.notify()

    def _run(self) -> None:
        with contextlib.closing(Connection(self._endpoint, patience=0)) as connection:
            while (scopes := self._wait()) is not None:
                for scope in scopes:
                    # The sandbox's own next call reports whatever is wrong.
                    with contextlib.suppress(errors.SbxError):
                        connection.call(api.ResolveRequest(scope=scope), api.ResolveReply)

    def _wait(self) -> list[api.Scope] | None:
        """The sandboxes that are due next, or `None` once there is none to keep."""
        with self._changed:
            first = min((claim.due for claim in self._claims), default=None)
            if first is None:
                self._is_running = False
                return None
            self._changed.wait(first - time.monotonic())
            now = time.monotonic()
            due = [claim for claim in self._claims if claim.due <= now]
            for claim in due:
                claim.due = now + claim.interval
            return [claim.scope for claim in due]
