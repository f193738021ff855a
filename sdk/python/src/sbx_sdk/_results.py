"""What commands give back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Output:
    data: bytes
    is_stderr: bool


@dataclass(frozen=True)
class ExecResult:
    exit_code: int
    """As a shell gives it: 128 + N for signal N, and 124 after a timeout."""
    stdout: str
    stderr: str
    commit: str | None
    """`None` if none was asked for."""
    timed_out: bool
    truncated: bool
    """The start of a stream was dropped, to stay within `max_output`."""


class Tail:
    """The end of a stream."""

    def __init__(self, limit: int) -> None:
        self._limit, self.data, self.truncated = limit, bytearray(), False

    def add(self, data: bytes) -> None:
        self.data += data
        excess = max(0, len(self.data) - self._limit)
        self.truncated |= excess > 0
        del self.data[:excess]

    def text(self) -> str:
        return self.data.decode(errors="replace")
