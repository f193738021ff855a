"""Every call of the API, against every level of access."""

import grpc
import pytest

from sbx_sdk import api

# Each level may also make the calls of those before it.
LEAST_ACCESS = {
    "read": """
        Bisect Blame Diff DiskUsage Export GetConfig Info ListFiles ListMounts ListOperations
        ListRefs ListRemotes ListRepos ListVms ListWorkspaces Log ReadFile ReadTar Resolve Show
        ShowRemote Status Watch WatchProgress Timeline ReadOutput Growth Attest
        CheckAttestation
    """,
    "write": """
        AbortMerge Annotate AttachWorkspace Checkout Commit ContinueMerge CreateRef DeleteRef Exec
        Fork Import ImportStream Init Merge Mount Pull Push ReadProcess RemoveWorkspace Restore
        ResumeVm Revert Rollback Run SignalProcess StartProcess StopVm SuspendVm Undo Unmount Upload
        WriteProcess
    """,
    "admin": """
        CollectRemote Prune RemoveRemote RemoveRepo SetConfig PruneRemote
    """,
    "admin of all": """
        CreateToken Evict Gc ListTokens Repair RevokeToken Verify
    """,
    "owner": """
        AddRemote Doctor Purge ServeMemory StartVm StopServingMemory SetHook Checkpoint Rewind
        PurgeRemote Keys CloneRepo
    """,
}
# Reading is enough, but only with a token for every repo.
ABOUT_THE_WHOLE_STORE = {"Growth"}
LEVELS = ["nobody", *LEAST_ACCESS]
NEEDS = {call: level for level, calls in LEAST_ACCESS.items() for call in calls.split()}
METHODS = [it for service in api.DESCRIPTOR.services_by_name.values() for it in service.methods]


@pytest.fixture(scope="module")
def address(host):
    return host.serve("--listen", "127.0.0.1:0")


def outcome(channel, method, headers):
    """The status of a request that names at most a repo, or of the start of its stream."""
    place = {"repo": "r", "scope": api.Scope(repo="r")}
    fields = {name: place[name] for name in place if name in method.input_type.fields_by_name}
    request = getattr(api, method.input_type.name)(**fields)
    path = f"/{method.containing_service.full_name}/{method.name}"
    call = channel.unary_stream(path)(request.SerializeToString(), metadata=headers)
    try:
        next(call, None)
    except grpc.RpcError as failure:
        return failure.code()
    call.cancel()
    return grpc.StatusCode.OK


def test_the_table_has_every_call():
    assert sorted(NEEDS) == sorted(method.name for method in METHODS)


@pytest.mark.parametrize("level", LEVELS)
def test_a_level_is_refused_exactly_the_calls_above_it(host, address, level, tmp_path):
    host.sbx("commit", "--repo", "r", "--allow-empty", "--dir", tmp_path)
    headers = []
    if level == "owner":
        address = f"unix:{host.store}/sbx.sock"
    elif level != "nobody":
        rights = ["--repos", "*" if level == "admin of all" else "r", "--access", level.split()[0]]
        secret = host.sbx("token", "create", "-q", level.replace(" ", "-"), *rights)
        headers = [("authorization", f"Bearer {secret}")]
    refusals = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
    options = [("grpc.default_authority", "localhost"), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address, options) as channel:
        refused = {it.name for it in METHODS if outcome(channel, it, headers) in refusals}
    above = {call for call in NEEDS if LEVELS.index(NEEDS[call]) > LEVELS.index(level)}
    assert refused == above | (ABOUT_THE_WHOLE_STORE if level in LEVELS[:4] else set())
