"""A caller who has a token, a certificate and no path on the host."""

import itertools
import subprocess

import pytest

from sbx_sdk import Client, api, errors

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def address(host, busybox):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE "
        "-keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=host.home, check=True, capture_output=True)
    (host.home / "secret").write_text("dropped from the template")
    host.sbx("commit", "--repo", "base", "--dir", host.home / "busybox/bin")
    host.sbx("import", "--repo", "base", busybox)
    tls = ["--tls-cert", host.home / "cert.pem", "--tls-key", host.home / "key.pem"]
    return host.serve("--listen", "127.0.0.1:0", *tls)


@pytest.fixture
def token(host, address):
    def make(rights):
        name = f"t{next(NUMBERS)}"
        options = f"--repos {name}-* --access write --template base {rights}"
        return host.sbx("token", "create", "-q", name, *options.split())

    return make


@pytest.fixture
def tenant(host, address, token):
    return lambda rights: Client(address, token(rights), tls_ca=host.home / "cert.pem")


def test_a_tenant_works_from_a_template_that_it_cannot_touch(tenant, kind):
    with tenant(f"--kind {kind}") as client:
        with client.run(template="base", kind=kind) as box:
            assert len(list(box.log())) == 1
            first = box.exec("echo 1 >/a").commit
            [fork] = box.fork()
            fork.exec("echo 2 >/a")
            box.merge(fork)
            assert box.files.read_text("/a") == "2\n"
            box.rollback(first)
            assert box.files.read_text("/a") == "1\n"
        assert list(client.sandboxes()) == []
        for attempt in (
            lambda: client.repo("base").resolve(),
            lambda: client.repo("base").tag("mine"),
            lambda: client.run(template="base", repo="base", kind=kind),
            lambda: client.run(template="other", kind=kind),
        ):
            with pytest.raises(errors.Denied):
                attempt()


def test_one_tenant_cannot_reach_the_sandbox_of_another(tenant):
    ours, theirs = tenant("--kind container"), tenant("--kind container")
    with ours, theirs, ours.run(template="base", kind="container") as box:
        dir = box.status().workspace.dir
        assert list(theirs.sandboxes()) == []
        with pytest.raises(errors.NotFound):
            theirs.call(api.StatusRequest(scope=api.Scope(dir=dir)), api.StatusReply)
        with pytest.raises(errors.NotFound):
            theirs.call(api.RemoveWorkspaceRequest(dir=dir), api.RemoveWorkspaceReply)
        # Not even its own is a place for its files.
        request = api.RestoreRequest(scope=api.Scope(dir=dir), paths=[b"bin"], to=dir + b"/x")
        with pytest.raises(errors.Denied):
            ours.call(request, api.RestoreReply)


@pytest.mark.parametrize(
    ("rights", "asked"),
    [
        ("", {"kind": "gvisor"}),
        ("--kind gvisor", {}),
        ("--kind container", {"network": "public"}),
        ("--kind container", {"allow": ["a.example"]}),
        ("--kind container --allow a.example", {"network": "public"}),
        ("--kind container --allow a.example", {"allow": ["a.example", "b.example"]}),
        ("--kind container --net public", {"publish": ["80"]}),
    ],
)
def test_no_weaker_isolation_or_more_network_than_granted(tenant, rights, asked):
    with tenant(rights) as client, pytest.raises(errors.Denied):
        client.run(template="base", **{"kind": "container"} | asked)


@pytest.mark.parametrize("limit", ["--max-sandboxes 3", "--max-memory 192M"])
def test_limits_count_forks_and_suspended_sandboxes(tenant, limit):
    options = {"template": "base", "kind": "container", "memory": "64M"}
    with tenant(f"--kind container {limit}") as client, client.run(**options) as box:
        with pytest.raises(errors.LimitExceeded):
            box.fork(3)
        forks = box.fork(2)
        forks[0].suspend()
        with pytest.raises(errors.LimitExceeded):
            client.run(**options)
        forks[0].remove()
        client.run(**options).remove()


def test_a_strange_certificate_or_token_fails_at_once(address, token, host):
    with (
        Client(f"https://{address}", token(""), patience=9999) as client,
        pytest.raises(errors.Unavailable),
    ):
        list(client.sandboxes())
    with (
        Client(address, "sbx_00", tls_ca=host.home / "cert.pem", patience=9999) as client,
        pytest.raises(errors.Denied),
    ):
        list(client.sandboxes())
    with (
        Client(f"http://{address}", "secret", tls_ca=host.home / "cert.pem") as client,
        pytest.raises(errors.Invalid),
    ):
        list(client.sandboxes())


def test_the_command_line_works_from_another_host(host, address, token):
    env = {"SBX_SERVER": address, "SBX_TOKEN": token("--kind container")}
    env |= {"SBX_STORE": "/nonexistent/store", "SBX_TLS_CA": str(host.home / "cert.pem")}

    def sbx(line, *args, **more):
        return host.sbx(*line.split(), *args, **env | more)

    sbx("run main --template base --kind container --branch box")
    env["SBX_REPO"] = sbx("repo list -q")
    sbx("exec --branch box -- sh -c", "echo remote >/a")
    sbx("fork --branch box --prefix try")
    sbx("cp --branch try/1 secret :/copied")
    sbx("commit --branch try/1")
    sbx("merge --branch box try/1")
    assert sbx("exec --branch box -- cat /a /copied") == "remote\ndropped from the template"
    for dir in sbx("workspace list -q").split():
        sbx("workspace rm", dir)
    assert sbx("workspace list -q") == ""
    for line, complaint in [("export box -o out.tar", "another host"), ("serve", "own host")]:
        assert complaint in sbx(line, check=False).stderr
    assert (
        "ertificate"
        in sbx("log", check=False, SBX_SERVER=f"https://{address}", SBX_TLS_CA="").stderr
    )
