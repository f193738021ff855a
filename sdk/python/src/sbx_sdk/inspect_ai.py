"""Sandboxes for Inspect, under the name `sbx`. Each sample gets its own, and keeps its history."""

from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    sandboxenv,
)
from pydantic import BaseModel

from . import AsyncClient, AsyncSandbox, errors


class SbxConfig(BaseModel, frozen=True, extra="forbid"):
    """As for `Client.run`. The server is the one that the environment names."""

    image: str = "python:3.12"
    archive: Path | None = None
    kind: Literal["vm", "gvisor", "container"] | None = None
    template: str = ""
    repo: str = ""
    user: str = ""
    workdir: str = ""
    cpus: int = 0
    memory: str = ""
    network: Literal["none", "public"] | None = None


@sandboxenv(name="sbx")
class SbxEnvironment(SandboxEnvironment):
    def __init__(self, client: AsyncClient, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.client, self.sandbox = client, sandbox

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SbxConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, SbxConfig | None):
            raise errors.Invalid(f"{config!r} is not an SbxConfig")
        options = (config or SbxConfig()).model_dump()
        image, archive, client = options.pop("image"), options.pop("archive"), AsyncClient()
        return {"default": cls(client, await client.run(archive or image, **options))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            own = environment.as_type(cls)
            async with own.client:
                await own.sandbox.remove()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        try:
            result = await self.sandbox.exec(
                cmd,
                input=input,
                cwd=cwd or "",
                env=env or {},
                user=user or "",
                timeout=timeout,
                max_output=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
            )
        except errors.SbxError as error:
            if error.reason == "CANNOT_RUN":
                raise PermissionError(error.message) from error
            if error.reason in ("COMMAND_NOT_FOUND", "CANNOT_START"):
                return ExecResult(False, 127, "", error.message)
            raise
        if result.timed_out:
            raise TimeoutError(f"the command was killed after {timeout} seconds")
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self.sandbox.files.write(file, contents, user=user or "")
        await self.sandbox.commit(f"Write {file}")

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        contents = bytearray()
        async for data in self.sandbox.files.stream(file, user=user or ""):
            contents += data
            if len(contents) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
                raise OutputLimitExceededError(limit, None)
        return contents.decode() if text else bytes(contents)
