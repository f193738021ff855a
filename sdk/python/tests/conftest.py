"""A real server for each test module, with a scratch store and HOME.

SBX_BINARY names sbx, and SBX_TEST_IMAGE a tar of Debian with Python; scripts/sdk sets both.
"""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from sbx_sdk import Client, api


class Host:
    def __init__(self, home):
        self.home, self.store, self.server = home, home / "store", None
        self.env = {"HOME": str(home), "SBX_STORE": str(self.store)}

    def sbx(self, *args, check=True, **env):
        words = [os.environ["SBX_BINARY"], *map(str, args)]
        env = os.environ | self.env | env
        done = subprocess.run(words, env=env, cwd=self.home, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip() if check else done

    def serve(self, *args):
        """Starts a server of its own, and returns its TCP address."""
        words = [os.environ["SBX_BINARY"], "serve", "--log-level", "warn", *map(str, args)]
        self.server = subprocess.Popen(words, env=os.environ | self.env)
        while self.server.poll() is None:
            with Client(f"unix:{self.store}/sbx.sock") as client:
                info = client.call(api.InfoRequest(), api.InfoReply)
            if info.pid == self.server.pid:
                return next(iter(info.tcp_addresses), None)
            time.sleep(0.02)
        raise AssertionError("the server did not start")

    def end_server(self, signal):
        self.server.send_signal(signal)
        self.server.wait()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if not (os.access("/dev/fuse", os.W_OK) and shutil.which("bwrap")):
        pytest.skip("needs /dev/fuse and bubblewrap")
    host = Host(tmp_path_factory.mktemp("host"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("SBX_SERVER", "SBX_TOKEN", "SBX_TLS_CA", "SBX_REPO"):
            patch.delenv(name, raising=False)
        for name, value in host.env.items():
            patch.setenv(name, value)
        yield host
        for dir in host.sbx("workspace", "list", "-q").splitlines():
            host.sbx("workspace", "rm", "--discard", dir)
        host.sbx("serve", "--stop", "--all")
    if host.server:
        host.server.wait()
    shutil.rmtree(host.home)


@pytest.fixture(scope="module")
def debian(host):
    if not Path(os.environ["SBX_TEST_IMAGE"]).exists():
        pytest.skip("needs a Debian image, which takes root to make")
    return Path(os.environ["SBX_TEST_IMAGE"])


@pytest.fixture(scope="module")
def busybox(host):
    root = host.home / "busybox"
    (root / "bin").mkdir(parents=True)
    program = shutil.copy(shutil.which("busybox"), root / "bin")
    for name in set(subprocess.check_output([program, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    return Path(shutil.make_archive(root, "tar", root))


@pytest.fixture(scope="module", params=["container", "gvisor"])
def kind(request):
    if request.param == "gvisor" and not (shutil.which("runsc") and os.geteuid() == 0):
        pytest.skip("needs runsc and root")
    return request.param


@pytest.fixture
def client(host):
    with Client() as client:
        yield client


@pytest.fixture
def box(client, busybox):
    with client.run(busybox, kind="container", workdir="/work") as box:
        yield box


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
