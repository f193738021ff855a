import random
import signal
import threading

import pytest

from sbx_sdk import Client, errors


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_every_step_happens_once_while_the_server_comes_and_goes(host, busybox, ending):
    host.serve()
    pace, done, restarts, commits = random.Random(0), threading.Event(), [], []

    def restart():
        # A slow machine must get its steps done between two of them.
        steps, slack = 0, 1
        while not done.wait(slack * pace.uniform(0.2, 1)):
            steps, slack = len(commits), (slack + 1 if len(commits) == steps else 1)
            host.end_server(ending)
            restarts.append(host.serve())

    restarter = threading.Thread(target=restart)
    with Client(f"unix:{host.store}/sbx.sock") as client:
        client.run(busybox, kind="container").remove()
        restarter.start()
        try:
            with client.run(busybox, kind="container") as box:
                while len(restarts) < 8:
                    result = box.exec(f"echo {len(commits)} >>steps; cat", input="x" * 700_000)
                    assert len(result.stdout) == 700_000
                    commits.append(result.commit)
                    with box.fork()[0] as fork:
                        assert fork.files.read_text("steps").split()[-1] == str(len(commits) - 1)
                assert box.files.read_text("steps").split() == [*map(str, range(len(commits)))]
                assert [commit.id for commit in box.log()][:-1] == commits[::-1]
        finally:
            done.set()
            restarter.join()
        assert list(client.sandboxes()) == []
    host.end_server(signal.SIGTERM)


def test_a_local_client_starts_the_server_again(host, box):
    box.exec("echo kept >a")
    host.sbx("serve", "--stop")
    assert box.exec("cat a").stdout == "kept\n"


def test_patience_ends(tmp_path):
    with (
        Client(f"unix:{tmp_path}/absent", patience=0.1) as client,
        pytest.raises(errors.Unavailable),
    ):
        client.repo("r").resolve()
