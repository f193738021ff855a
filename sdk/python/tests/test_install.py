"""Installed in a fresh virtualenv, the package runs the examples as they are written."""

import os
import subprocess
import zipfile
from pathlib import Path

import pytest

SDK = Path(__file__).resolve().parent.parent
ROOT = SDK.parent.parent
# Taken before a test swaps HOME, which has the settings and the cache of the installer.
OUTER_ENV = dict(os.environ)

PROJECT = {
    "setup.py": "import setuptools; setuptools.setup(name='calc', py_modules=['calc'])",
    "calc.py": "ANSWER = 0",
    "test_calc.py": "import calc\ndef test(): assert calc.ANSWER == 42",
    "fix": "#!/bin/sh\necho 'ANSWER = 21 * 2' >calc.py",
}


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(scratch):
    run("uv", "build", "--out-dir", scratch, SDK, env=OUTER_ENV)
    [built] = scratch.glob("*.whl")
    assert {"sbx_sdk/py.typed", "sbx_sdk/api.pyi"} <= set(zipfile.ZipFile(built).namelist())
    return built


def git_url(scratch):
    git = ["git", f"--git-dir={scratch}/repo.git", f"--work-tree={ROOT}"]
    run("git", "init", "--bare", scratch / "repo.git")
    run(*git, "add", "sdk", "proto", cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "sdk")
    return f"git+file://{scratch}/repo.git#subdirectory=sdk/python"


@pytest.fixture(scope="module", params=[wheel, git_url])
def python(request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("install")
    run("uv", "venv", scratch / "venv", env=OUTER_ENV)
    python = scratch / "venv/bin/python"
    run("uv", "pip", "install", "--python", python, request.param(scratch), env=OUTER_ENV)
    return python


def test_the_first_example(python, client, debian, kind):
    offline = {"PIP_NO_BUILD_ISOLATION": "0", "PIP_BREAK_SYSTEM_PACKAGES": "1"}
    with client.run(debian, kind="container", workdir="/app", env=offline) as template:
        for name, text in PROJECT.items():
            template.files.write(name, text)
        template.exec("chmod +x fix")
    example = (ROOT / "docs/python.md").read_text().split("```python\n")[1].split("```")[0]
    branch = f"{python.parts[-4]}-{kind}"
    ours = f'"{template.branch}", template="{template.repo}", kind="{kind}", branch="{branch}"'
    assert '"python:3.12", kind="gvisor"' in example
    run(python, "-c", example.replace('"python:3.12", kind="gvisor"', ours), cwd="/")
    merged = client.repo("sandboxes", branch)
    assert b"".join(merged.cat("/app/calc.py")) == b"ANSWER = 21 * 2\n"
    assert {commit.metadata.get("exit_code", "0") for commit in merged.log()} == {"0"}


def test_the_tree_search(python, client, debian):
    before = set(client.repo("sandboxes").branches())
    output = run(python, SDK / "examples/tree_search.py", debian, "--kind", "container")
    assert "width * height" in output
    assert "sum(values) / len(values)" in output
    assert len(set(client.repo("sandboxes").branches()) - before) == 1
