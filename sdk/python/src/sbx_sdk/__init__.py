"""Run, fork, merge and roll back sandboxes with sbx."""

from . import api, errors
from ._async.client import AsyncClient
from ._async.files import AsyncFiles
from ._async.history import AsyncRepo
from ._async.process import AsyncProcess
from ._async.sandbox import AsyncSandbox
from ._results import ExecResult, Output
from ._sync.client import Client
from ._sync.files import Files
from ._sync.history import Repo
from ._sync.process import Process
from ._sync.sandbox import Sandbox
from .errors import SbxError

__all__ = [
    "AsyncClient",
    "AsyncFiles",
    "AsyncProcess",
    "AsyncRepo",
    "AsyncSandbox",
    "Client",
    "ExecResult",
    "Files",
    "Output",
    "Process",
    "Repo",
    "Sandbox",
    "SbxError",
    "api",
    "errors",
]
