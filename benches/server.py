"""What a long-running server gains, and how well small commits share it with large ones."""

import os
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import grpc

from harness import GIB, MIB, Bench, Row, Sbx, at_most, check, check_same_bytes, command, faster
from harness.data import data_blocks, make_tree, text, warm

PROTO = Path(__file__).parent.parent / "proto"


def run(bench: Bench) -> None:
    stubs = bench.directory()
    outputs = [f"--python_out={stubs}", f"--grpc_python_out={stubs}"]
    files = sorted(PROTO.glob("sbx/v1/*.proto"))
    command(sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", *outputs, *files)
    sys.path.insert(0, str(stubs))

    if bench.wants("small-commit", "small-commit-cli"):
        small_commits(bench)
    if bench.wants("busy-p99", "streamed"):
        image = make_image(bench)
        if bench.wants("busy-p99"):
            beside_a_large_commit(bench, image)
        if bench.wants("streamed"):
            streamed(bench, image)


class Api:
    """The few calls that are measured. Each returns its time in seconds."""

    def __init__(self, socket: Path) -> None:
        from sbx.v1 import commit_pb2, sbx_pb2_grpc

        options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
        self.stub = sbx_pb2_grpc.SbxStub(grpc.insecure_channel(f"unix:{socket}", options))
        self.messages: Any = commit_pb2

    def commit(self, **fields: Any) -> float:
        return self._timed(self.stub.Commit, self.messages.CommitRequest(**fields))

    def commit_image(self, image: Path) -> float:
        files = {"memory": bytes(image), "vmstate": bytes(image.with_name("vmstate"))}
        return self.commit(scope={"repo": "vm"}, snapshot=files)

    def upload_image(self, image: Path) -> float:
        part = self.messages.UploadRequest

        def parts() -> Iterator[Any]:
            yield part(header={"commit": {"scope": {"repo": "vm"}}})
            for file in (image, image.with_name("vmstate")):
                yield part(file={"path": file.name, "size": file.stat().st_size})
                for offset, data in data_blocks(file):
                    yield part(extent={"offset": offset, "data": data})
            yield part(finish=True)

        return self._timed(self.stub.Upload, parts())

    @staticmethod
    def _timed(method: Any, request: Any) -> float:
        start = time.perf_counter()
        reply = method(request)
        seconds = time.perf_counter() - start
        check(reply.created, "a measured call made no commit")
        return seconds


class Sandbox:
    """A workspace of 100 files, of which each commit finds one edited."""

    def __init__(self, bench: Bench, sbx: Sbx) -> None:
        self.sbx, self.tree, self.rng = sbx, bench.directory(), random.Random(1)
        self.files = make_tree(self.tree, 100)
        sbx("init", cwd=self.tree)
        sbx("commit", cwd=self.tree)

    def edit(self) -> None:
        self.rng.choice(self.files).write_bytes(text(self.rng, 300))

    def commit_by_cli(self) -> float:
        self.edit()
        return self.sbx("commit", cwd=self.tree).seconds

    def commit_by_grpc(self, api: Api) -> float:
        self.edit()
        return api.commit(scope={"dir": bytes(self.tree)})


def make_image(bench: Bench) -> Path:
    """Memory in which no two pages are equal, and which compresses to about half."""
    image, rng = bench.directory() / "memory", random.Random(2)
    with image.open("wb") as stream:
        for _ in range(bench.pick(GIB, 16 * MIB) // MIB):
            stream.write(rng.randbytes(MIB // 2).hex().encode())
    image.with_name("vmstate").write_bytes(b"device state")
    os.sync()
    return image


def small_commits(bench: Bench) -> None:
    alone, served = bench.sbx(), bench.sbx()
    with served.serving() as socket:
        api, direct, shared = Api(socket), Sandbox(bench, alone), Sandbox(bench, served)
        os.sync()
        rounds = [
            (direct.commit_by_cli(), shared.commit_by_cli(), shared.commit_by_grpc(api))
            for _ in range(bench.pick(101, 3))
        ]
    cli, forwarded, by_grpc = (median(times) for times in zip(*rounds, strict=True))
    peers = {"CLI alone": cli}
    bench.report(Row("small-commit", "small commit over gRPC", by_grpc, peers, [faster(2)]))
    title = "small commit, CLI forwarding"
    bench.report(Row("small-commit-cli", title, forwarded, peers, [faster(2)]))


def beside_a_large_commit(bench: Bench, image: Path) -> None:
    idle: list[float] = []
    busy: list[float] = []
    for _ in range(bench.pick(3, 1)):
        sbx = bench.sbx()
        with sbx.serving() as socket, ThreadPoolExecutor() as pool:
            api, sandbox = Api(socket), Sandbox(bench, sbx)
            warm(image)
            os.sync()
            idle += [sandbox.commit_by_grpc(api) for _ in range(bench.pick(200, 5))]
            large = pool.submit(Api(socket).commit_image, image)
            while not large.done() or len(busy) < 2:
                busy.append(sandbox.commit_by_grpc(api))
            large.result()
        command("rm", "-rf", sbx.store)
    at_rest, loaded = (quantiles(times, n=100, method="inclusive")[98] for times in (idle, busy))
    bench.say(f"{len(busy)} small commits beside the large ones, median {median(busy):.4f} s")
    title = "99th percentile of small commits beside a 1 GiB commit"
    bench.report(Row("busy-p99", title, loaded, {"idle": at_rest}, [at_most(10)]))


def streamed(bench: Bench, image: Path) -> None:
    seconds = []
    for send in (Api.commit_image, Api.upload_image):
        sbx, out = bench.sbx(), bench.directory()
        with sbx.serving() as socket:
            warm(image)
            os.sync()
            seconds.append(send(Api(socket), image))
        sbx("checkout", "main", "--repo", "vm", "--to", out)
        check_same_bytes(out / "memory", image)
        command("rm", "-rf", sbx.store, out)
    title = "streamed commit of 1 GiB"
    bench.report(Row("streamed", title, seconds[1], {"by path": seconds[0]}, [at_most(2)]))
