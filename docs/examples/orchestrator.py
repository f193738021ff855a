"""Drives sandboxes through `sbx serve`: commits, forks, compares, and rolls back.

mkdir stubs
python -m grpc_tools.protoc -Iproto --python_out=stubs --grpc_python_out=stubs proto/sbx/v1/*.proto
PYTHONPATH=stubs python docs/examples/orchestrator.py unix:$SBX_STORE/sbx.sock /tmp/demo

On HOST:PORT, set SBX_TOKEN to a write token whose --dir covers the demo's directory.
"""

import os
import sys
import uuid
from pathlib import Path

import grpc
from sbx.v1 import commit_pb2, common_pb2, history_pb2, sbx_pb2_grpc, workspace_pb2

TOKEN = os.environ.get("SBX_TOKEN")
AUTH = [("authorization", f"Bearer {TOKEN}")] if TOKEN else []


def scope(sandbox: Path) -> common_pb2.Scope:
    """A workspace implies its repo and its branch."""
    return common_pb2.Scope(dir=os.fsencode(sandbox))


def commit(sbx: sbx_pb2_grpc.SbxStub, sandbox: Path, message: str) -> str:
    request = commit_pb2.CommitRequest(
        scope=scope(sandbox), message=message, request_id=str(uuid.uuid4())
    )
    try:
        reply = sbx.Commit(request, metadata=AUTH, timeout=60)
    except grpc.RpcError as error:
        if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise
        # The request id makes this safe, even if only the reply was lost.
        reply = sbx.Commit(request, metadata=AUTH, timeout=60, wait_for_ready=True)
    return str(reply.id)


def patch(sbx: sbx_pb2_grpc.SbxStub, sandbox: Path, old: str, new: str) -> bytes:
    request = history_pb2.DiffRequest(
        scope=scope(sandbox), old=old, new=new, detail=history_pb2.DIFF_DETAIL_PATCH
    )
    return b"".join(
        reply.patch_start + b"".join(change.patch for change in reply.changes)
        for reply in sbx.Diff(request, metadata=AUTH)
    )


def main(address: str, home: Path) -> None:
    # Without an authority of its own, grpcio sends the socket's path, which HTTP/2 does not allow.
    channel = grpc.insecure_channel(address, options=[("grpc.default_authority", "localhost")])
    sbx = sbx_pb2_grpc.SbxStub(channel)

    sandbox = home / "main"
    sandbox.mkdir(parents=True)
    (sandbox / "answer.txt").write_text("0\n")
    sbx.Init(workspace_pb2.InitRequest(dir=os.fsencode(sandbox), repo=home.name), metadata=AUTH)
    start = commit(sbx, sandbox, "before the agents")

    fork = workspace_pb2.ForkRequest(scope=scope(sandbox), count=3, to=os.fsencode(home / "try"))
    for workspace, answer in zip(sbx.Fork(fork, metadata=AUTH).forks, (41, 42, 43), strict=True):
        attempt = Path(os.fsdecode(workspace.dir))
        (attempt / "answer.txt").write_text(f"{answer}\n")  # An agent would work here.
        result = commit(sbx, attempt, f"try {answer}")

        changes = patch(sbx, attempt, start, result)
        print(changes.decode(errors="replace"))
        if b"+42\n" in changes:
            print(f"winner: {workspace.branch}")
            adopt = workspace_pb2.CheckoutRequest(scope=scope(sandbox), rev=workspace.branch)
            sbx.Checkout(adopt, metadata=AUTH)
        else:
            back = workspace_pb2.RollbackRequest(scope=scope(attempt), rev=start)
            sbx.Rollback(back, metadata=AUTH)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]).resolve())
