"""Writes what the package derives: the API's messages, and the sync client from the async one."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import unasync
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
PACKAGE = HERE / "src/sbx_sdk"


def write_messages() -> None:
    """The proto files become one, so that all messages are in one module."""
    texts = [file.read_text() for file in sorted(HERE.glob("proto/sbx/v1/*.proto"))]
    body = re.sub(r"(?m)^(syntax|package|import|option) .*", "", "".join(texts))
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "api.proto").write_text(f'syntax = "proto3"; package sbx.v1;{body}')
        outputs = ["--pyi_out=.", f"--descriptor_set_out={PACKAGE / 'api.pb'}"]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, "api.proto"]
        subprocess.run(protoc, cwd=scratch, check=True)
        shutil.copy(Path(scratch, "api_pb2.pyi"), PACKAGE / "api.pyi")


def write_sync_client() -> None:
    sources = sorted(PACKAGE.glob("_async/*.py"))
    names = re.findall(r"(?m)^class (Async\w+)", "".join(map(Path.read_text, sources)))
    renamed = {name: name.removeprefix("Async") for name in names} | {"_io_async": "_io_sync"}
    shutil.rmtree(PACKAGE / "_sync", ignore_errors=True)
    rule = unasync.Rule(f"{PACKAGE}/_async/", f"{PACKAGE}/_sync/", renamed)
    unasync.unasync_files(map(str, sources), [rule])


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        write_messages()
        write_sync_client()


if __name__ == "__main__":
    write_messages()
    write_sync_client()
