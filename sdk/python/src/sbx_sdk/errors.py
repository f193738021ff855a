"""What calls raise. The class follows the gRPC status, and `reason` tells more."""

from collections.abc import Mapping

from . import api


class SbxError(Exception):
    def __init__(
        self, message: str, reason: str = "", hint: str = "", details: Mapping[str, str] = {}
    ) -> None:
        super().__init__(f"{message}\nhint: {hint}" if hint else message)
        self.message, self.reason, self.hint, self.details = message, reason, hint, dict(details)


class Invalid(SbxError):
    """The request makes no sense."""


class NotFound(SbxError):
    """There is no such repo, revision, path or sandbox."""


class Exists(SbxError):
    """The name is taken."""


class AlreadyDone(Exists):
    """The call took effect, but the server ended before it could answer."""


class Refused(SbxError):
    """It would lose work, or the state is not right for it."""


class Conflict(SbxError):
    """Another caller moved the branch first."""


class MergeConflict(Conflict):
    """Both sides changed the same thing, so nothing was merged."""

    def __init__(self, reply: api.MergeReply) -> None:
        first = reply.conflicts[0].path.decode(errors="replace")
        message = f"{reply.conflict_count} paths conflict, such as {first!r}"
        super().__init__(message, "MERGE_CONFLICT", "merge again with ours, theirs or resolutions")
        self.conflicts = list(reply.conflicts)


class Denied(SbxError):
    """The token is missing, or does not allow it."""


class LimitExceeded(SbxError):
    """A quota, a token's limit or the disk is used up."""


class Damaged(SbxError):
    """Stored data cannot be read back."""


class Unavailable(SbxError):
    """The server gave no answer for as long as the client's patience."""
