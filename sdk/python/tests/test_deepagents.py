"""The conformance suite of deepagents."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sbx_sdk import Client
from sbx_sdk.deepagents import SbxBackend

# These expect what deepagents' own protocol, and its BaseSandbox, no longer say.
OUTDATED = {
    "test_glob": "a glob gives absolute paths",
    "test_glob_basic_pattern": "a glob gives absolute paths",
    "test_glob_hidden_files_explicitly": "a glob gives absolute paths",
    "test_glob_with_character_class": "a glob gives absolute paths",
    "test_glob_with_question_mark": "a glob gives absolute paths",
    "test_glob_with_directories": "a glob gives only files",
    "test_write_existing_file_fails": "a write replaces the file",
}


@pytest.fixture(autouse=True)
def expect_the_outdated_to_fail(request):
    if reason := OUTDATED.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


class TestBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, debian, kind):
        # Root could read the file that one test has made unreadable.
        with Client() as client, client.run(debian, kind=kind, user="nobody") as box:
            yield SbxBackend(box)
