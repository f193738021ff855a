"""The conformance suite of deepagents."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sbx_sdk import Client
from sbx_sdk.deepagents import SbxBackend


class TestBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, debian, kind):
        # Root could read the file that one test has made unreadable.
        with Client() as client, client.run(debian, kind=kind, user="nobody") as box:
            yield SbxBackend(box)
