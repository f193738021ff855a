import asyncio
import hashlib
import random
import tarfile

import pytest
from conftest import wait_until

from sbx_sdk import AsyncClient, api, errors


def test_a_command_is_a_commit(box):
    result = box.exec("echo $A >a; cat; echo no >&2; exit 3", env={"A": "1"}, input="in")
    assert (result.exit_code, result.stdout, result.stderr) == (3, "in", "no\n")
    newest = next(box.log())
    assert (newest.id, newest.metadata["exit_code"]) == (result.commit, "3")
    assert b"".join(box.cat("/work/a", result.commit)) == b"1\n"
    assert [change.patch[-3:] for change in box.diff(paths=["/work/a"])] == [b"+1\n"]
    assert box.exec(["echo", "$A;"], commit=False).stdout == "$A;\n"
    assert box.exec("sleep 99", timeout=0.1).timed_out


def test_output_streams_whole_and_the_result_keeps_its_end(box):
    seen = []
    result = box.exec("seq 300000", on_output=lambda piece: seen.append(piece.data), max_output=7)
    assert b"".join(seen).split() == [b"%d" % number for number in range(1, 300001)]
    assert (result.stdout, result.truncated) == ("300000\n", True)


def test_a_command_ends_with_its_caller(box):
    def fail(_):
        raise KeyboardInterrupt

    def broken_input():
        yield b"half"
        raise OSError("the source is gone")

    with pytest.raises(KeyboardInterrupt):
        box.exec("echo started; sleep 987", on_output=fail)
    wait_until(lambda: "987" not in box.exec(["ps"]).stdout)
    with pytest.raises(OSError, match="the source is gone"):
        box.exec("cat && touch whole", input=broken_input())
    assert box.exec("test -e whole").exit_code == 1


def test_a_process_takes_input_as_it_goes(box):
    process = box.start("while read n; do echo $((n * 2)); done", stdin=True, detach=False)
    process.write(b"21\n")
    assert next(process.output()).data == b"42\n"
    process.write(b"4\n", close=True)
    assert [piece.data for piece in process.output()] == [b"8\n"]
    assert process.wait().code == 0


def test_files(box, tmp_path):
    data = random.Random(0).randbytes(3_500_001)
    box.files.write("-odd name/$x", iter([data[:5], b"", data[5:]]))
    assert box.exec("sha256sum <'-odd name/$x'").stdout[:64] == hashlib.sha256(data).hexdigest()
    assert box.files.read("/work/-odd name/$x") == data
    for path, error in [("absent", FileNotFoundError), ("/bin", IsADirectoryError)]:
        with pytest.raises(error, match=path):
            box.files.read(path)

    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "in/sub/f").write_bytes(data)
    box.files.upload(tmp_path / "in", "copy")
    box.files.upload(tmp_path / "in/sub/f", "copy/g")
    box.files.download("copy", tmp_path / "out")
    assert [(tmp_path / "out" / name).read_bytes() for name in ("sub/f", "g")] == [data, data]
    box.exec(f"ln -s {tmp_path} copy/escape")
    with pytest.raises(tarfile.FilterError):
        box.files.download("copy", tmp_path / "hostile")


def test_fork_merge_and_roll_back(client, busybox, kind):
    with client.run(busybox, kind=kind, workdir="/work") as box:
        first = box.exec("echo 0 >a").commit
        one, two = box.fork(2)
        one.files.write("a", "one\n")
        two.exec("echo two >a; echo new >b")
        assert box.files.read_text("a") == "0\n"
        box.merge(one)
        with pytest.raises(errors.MergeConflict) as conflict:
            box.merge(two)
        assert box.exec("cat *").stdout == "one\n"
        box.merge(two, resolutions={conflict.value.conflicts[0].path.decode(): b"both\n"})
        assert box.exec("cat *").stdout == "both\nnew\n"
        box.rollback(first)
        assert box.exec("cat *", commit=False).stdout == "0\n"
        box.undo()
        box.suspend()
        assert box.status().vm_state == "suspended"
        assert box.exec("cat *").stdout == "both\nnew\n"
    assert list(client.sandboxes()) == []
    assert {box.branch, one.branch, two.branch} <= set(client.repo(box.repo).branches())


def test_history_pages_by_itself_and_travels(client, box, tmp_path):
    box.exec("mkdir many; cd many; seq 2500 | xargs touch")
    assert len(list(box.ls("/work/many"))) == 2500
    box.annotate({"score": 0.75})
    assert [commit.id for commit in box.log(where=["score>0.5"])] == [box.tag("good")]

    remote = api.Remote(name="origin", url=(tmp_path / "remote").as_uri())
    client.repo(box.repo).add_remote(remote)
    box.push()
    pulled = client.repo("pulled", box.branch)
    pulled.add_remote(remote)
    pulled.pull()
    box.export(tmp_path / "bundle", bundle=True)
    assert client.repo("imported").import_archive(tmp_path / "bundle") == pulled.resolve("good")


def test_errors_are_typed_and_have_hints(client, box):
    with pytest.raises(errors.NotFound) as missing:
        box.rollback("nowhere")
    assert missing.value.details["name"] == "nowhere"
    with pytest.raises(errors.SbxError, match=r"hint: .*sh -c") as unknown:
        box.exec(["no-such-program"])
    assert unknown.value.reason == "COMMAND_NOT_FOUND"
    with pytest.raises(errors.Invalid):
        box.fork(0)


def test_one_that_nobody_holds_expires_with_its_work_on_its_branch(client, busybox):
    kept, dropped = (client.run(busybox, kind="container", expire=10) for _ in range(2))
    dropped.files.write("/unsaved", "work")
    repo = client.repo(dropped.repo, dropped.branch)
    del dropped
    request = api.ListVmsRequest()
    wait_until(lambda: len(client.call(request, api.ListVmsReply).vms) < 2)
    assert b"".join(repo.cat("/unsaved")) == b"work"
    with kept:
        assert kept.exec("echo here").stdout == "here\n"


async def test_the_async_client_runs_forks_side_by_side(busybox):
    async with AsyncClient() as client, await client.run(busybox, kind="container") as box:
        forks = await box.fork(3)
        work = (fork.exec(f"cat >f{n}", input=str(n)) for n, fork in enumerate(forks))
        await asyncio.gather(*work)
        for fork in forks:
            await box.merge(fork)
        assert (await box.exec("cat f?")).stdout == "012"
        assert len([commit async for commit in box.log(where=["exit_code=0"])]) >= 3
