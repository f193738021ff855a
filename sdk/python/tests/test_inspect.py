"""The conformance suite of Inspect, and a whole evaluation."""

import os

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sbx_sdk.inspect_ai import SbxConfig, SbxEnvironment

# Root is refused nothing.
AS_A_PLAIN_USER = {
    "test_read_file_not_allowed",
    "test_write_binary_file_without_permissions",
    "test_write_text_file_without_permissions",
}


@pytest.fixture
async def sandbox_env(request, debian, kind):
    name = request.node.originalname
    if name.endswith("_as_user") and os.geteuid() != 0:
        pytest.skip("a container without root has one user")
    user = "nobody" if name in AS_A_PLAIN_USER else ""
    config = SbxConfig(archive=debian, kind=kind, user=user, workdir="/tmp")
    environments = await SbxEnvironment.sample_init("self-check", config, {})
    yield environments["default"]
    await SbxEnvironment.sample_cleanup("self-check", config, environments, interrupted=False)


def test_an_evaluation_gives_each_sample_its_files(host, client, debian):
    @solver
    def read():
        async def solve(state, generate):
            state.metadata["read"] = (await sandbox().exec(["cat", "given"])).stdout
            return state

        return solve

    samples = [Sample(input="?", files={"given": text}) for text in ("one 1", "two 2")]
    spec = SandboxEnvironmentSpec("sbx", SbxConfig(archive=debian, kind="container"))
    task = inspect_ai.Task(samples, solver=read(), sandbox=spec)
    [log] = inspect_ai.eval(task, model="mockllm/model", display="none", log_dir=str(host.home))
    assert [sample.metadata.get("read") for sample in log.samples] == ["one 1", "two 2"], log.error
    assert list(client.sandboxes()) == []
