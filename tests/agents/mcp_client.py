"""Drives `sbx mcp` in this workspace. The argument is a commit of another repo, or --lazy."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.types import TextContent

MAX_BYTES = 32 << 10
TOOLS = {"status", "commit", "log", "diff", "merge", "rollback", "undo"}
FORK_TOOLS = {"fork", "forks", "remove_fork"}


async def call(session: ClientSession, tool: str, /, **arguments: Any) -> Any:
    result = await session.call_tool(tool, arguments)
    assert not result.is_error, result
    [content] = result.content
    assert isinstance(content, TextContent)
    assert len(content.text.encode()) <= MAX_BYTES
    assert json.loads(content.text) == result.structured_content
    return result.structured_content


async def history(session: ClientSession) -> None:
    file = Path("a")
    file.write_text("0\n")
    assert (await call(session, "status"))["changes"] == [{"path": "a", "kind": "added"}]
    first = await call(session, "commit", message="first", metadata={"turn": 1, "score": 0.5})
    # An idle server leaves the store to others.
    assert subprocess.check_output(["sbx", "show", "-q"], text=True).strip() == first["id"]

    forks = (await call(session, "fork", count=2))["forks"]
    for number, fork in enumerate(forks, 1):
        Path(fork["dir"], "a").write_text(f"{number}\n")
    assert "-0\n+2\n" in (await call(session, "diff", fork="try/2"))["patch"]
    await asyncio.gather(*(call(session, "commit", fork=fork["fork"]) for fork in forks))
    assert (await call(session, "fork"))["forks"][0]["fork"] == "try2/1"

    assert (await call(session, "merge", rev="try/1"))["outcome"] == "fast_forward"
    stopped = await call(session, "merge", rev="try/2")
    assert (stopped["outcome"], stopped["conflicts"][0]["kind"]) == ("in_progress", "content")
    assert (await session.call_tool("merge", {"action": "continue"})).is_error
    file.write_text("3\n")
    merged = await call(session, "merge", action="continue")
    assert (await call(session, "log", limit=1))["commits"][0]["id"] == merged["id"]
    [found] = (await call(session, "log", where={"turn": "1", "score": 0.5}))["commits"]

    file.write_text("unsaved\n")
    assert (await call(session, "rollback", rev=found["id"]))["saved"]
    assert file.read_text() == "0\n"
    await call(session, "undo")
    assert file.read_text() == "unsaved\n"


async def forks(session: ClientSession) -> None:
    listed = (await call(session, "forks"))["forks"]
    assert [fork["fork"] for fork in listed] == ["try/1", "try/2", "try2/1"]
    assert not any(fork["unsaved"] for fork in listed)
    place = Path(listed[1]["dir"])
    (place / "late").write_text("not committed\n")
    listed = (await call(session, "forks", name="try"))["forks"]
    assert [fork["unsaved"] for fork in listed] == [False, True]
    [warning] = (await call(session, "merge", rev="try/2", dry_run=True))["warnings"]
    assert "try/2 has unsaved work" in warning
    assert not (await call(session, "merge", rev="try/1", dry_run=True))["warnings"]

    saved = (await call(session, "remove_fork", fork="try/2"))["saved"]
    assert subprocess.check_output(["sbx", "cat", f"{saved}:late"]) == b"not committed\n"
    assert not place.exists() and len((await call(session, "forks"))["forks"]) == 2


async def lazy_forks(session: ClientSession) -> None:
    Path("a").write_text("unsaved\n")
    [lazy] = (await call(session, "fork", lazy=True))["forks"]
    assert os.path.ismount(lazy["dir"]) and Path(lazy["dir"], "a").read_text() == "unsaved\n"
    await call(session, "remove_fork", fork=lazy["fork"])
    assert not Path(lazy["dir"]).exists()


async def generated(session: ClientSession) -> None:
    Path(".gitignore").write_text("build/\n")
    Path("build").mkdir()
    for number in range(300):
        Path(f"build/{number}").write_text("output\n")
    for tool in ("status", "diff"):
        result = await call(session, tool)
        assert [change["path"] for change in result["changes"]] == [".gitignore", "a"]
        assert result["generated"] == 301 and "truncated" not in result
    assert "+output" in (await call(session, "diff", paths=["build/7"]))["patch"]


async def bounds(session: ClientSession, foreign: str) -> None:
    for number in range(300):
        Path(f"{number:0200}").write_text("text\n" * 100)
    for tool in ("status", "diff"):
        result = await call(session, tool)
        assert result["truncated"] and result["changes"]
    await call(session, "commit", message="long " * 100_000)
    assert (await call(session, "log", limit=1000))["truncated"]

    refused: list[tuple[str, dict[str, Any]]] = [
        ("log", {"rev": foreign}),
        ("diff", {"old": foreign[:12]}),
        ("merge", {"rev": foreign}),
        ("rollback", {"rev": foreign}),
        ("fork", {"rev": foreign}),
        ("fork", {"name": "../escape"}),
        ("fork", {"count": 1000}),
        ("status", {"fork": "../other"}),
        ("remove_fork", {"fork": ""}),
        ("remove_fork", {"fork": "main"}),
        ("remove_fork", {"fork": "try/../../other"}),
        ("commit", {"metadata": {"nested": {"a": 1}}}),
        ("rollback", {"revision": "HEAD~1"}),
    ]
    for tool, arguments in refused:
        assert (await session.call_tool(tool, arguments)).is_error, (tool, arguments)


async def main(foreign: str) -> None:
    server = StdioServerParameters(command="sbx", args=["mcp"], env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        if foreign == "--lazy":
            await lazy_forks(session)
            return
        tools = (await session.list_tools()).tools
        assert {tool.name for tool in tools if tool.description} == TOOLS | FORK_TOOLS
        for tool in tools:
            for name, schema in tool.input_schema["properties"].items():
                assert isinstance(schema["type"], str) and "null" not in json.dumps(schema), name
        await history(session)
        await forks(session)
        await generated(session)
        await bounds(session, foreign)


asyncio.run(main(sys.argv[1]))
