"""Between Python's values and the API's."""

import math
import os
from collections.abc import Mapping

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

from . import api, errors

PIECE_BYTES = 1 << 20

_PATHS = {
    method.input_type.name: f"/{service.full_name}/{method.name}"
    for service in api.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
_ERRORS: dict[grpc.StatusCode, type[errors.SbxError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.Invalid,
    grpc.StatusCode.NOT_FOUND: errors.NotFound,
    grpc.StatusCode.ALREADY_EXISTS: errors.Exists,
    grpc.StatusCode.FAILED_PRECONDITION: errors.Refused,
    grpc.StatusCode.ABORTED: errors.Conflict,
    grpc.StatusCode.UNAUTHENTICATED: errors.Denied,
    grpc.StatusCode.PERMISSION_DENIED: errors.Denied,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.LimitExceeded,
    grpc.StatusCode.DATA_LOSS: errors.Damaged,
    grpc.StatusCode.UNAVAILABLE: errors.Unavailable,
    # A server cancels what outlasts its drain. The caller's own cancellation never comes here.
    grpc.StatusCode.CANCELLED: errors.Unavailable,
}


def path_of(request: type[Message]) -> str:
    return _PATHS[request.DESCRIPTOR.name]


def error_of(failure: grpc.RpcError) -> errors.SbxError:
    info = error_details_pb2.ErrorInfo()
    for key, value in failure.trailing_metadata() or ():  # type: ignore[misc]
        if key == "grpc-status-details-bin":  # type: ignore[has-type]
            for detail in status_pb2.Status.FromString(value).details:  # type: ignore[has-type]
                detail.Unpack(info)
    kind = _ERRORS.get(failure.code(), errors.SbxError)
    if info.reason == "ALREADY_DONE":
        kind = errors.AlreadyDone
    details = dict(info.metadata)
    return kind(failure.details() or "", info.reason, details.pop("hint", ""), details)


def duration(seconds: float | None) -> str:
    return "" if seconds is None else f"{max(1, math.ceil(seconds * 1000))}ms"


def variables(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in env.items()]


def texts(values: Mapping[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in values.items()}


def raw(text: str | bytes | os.PathLike[str]) -> bytes:
    return os.fsencode(text)
