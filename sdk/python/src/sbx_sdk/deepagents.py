"""A sandbox as a backend of LangChain's deepagents. Each of its commands is a commit."""

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileOperationError,
    FileUploadResponse,
)
from deepagents.backends.sandbox import BaseSandbox

from . import Sandbox

_ERRORS: dict[type[OSError], FileOperationError] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    FileExistsError: "invalid_path",
}


class SbxBackend(BaseSandbox):
    """The image needs `python3`, which deepagents runs for its file tools."""

    def __init__(self, sandbox: Sandbox, *, timeout: int = 1800) -> None:
        self.sandbox, self._timeout = sandbox, timeout

    @property
    def id(self) -> str:
        return f"{self.sandbox.repo}/{self.sandbox.branch}"

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        limit = self._timeout if timeout is None else timeout
        result = self.sandbox.exec(command, timeout=limit or None)
        note = f"\nThe command was killed after {limit} seconds." if result.timed_out else ""
        output = result.stdout + result.stderr + note
        return ExecuteResponse(output, result.exit_code, result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [self._upload(path, contents) for path, contents in files]
        self.sandbox.commit(f"Write {files[0][0]}" if len(files) == 1 else "Write files")
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, contents: bytes) -> FileUploadResponse:
        if not _is_valid(path):
            return FileUploadResponse(path, error="invalid_path")
        try:
            self.sandbox.files.write(path, contents)
        except OSError as error:
            return FileUploadResponse(path, error=_ERRORS.get(type(error), str(error)))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not _is_valid(path):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, self.sandbox.files.read(path))
        except OSError as error:
            return FileDownloadResponse(path, error=_ERRORS.get(type(error), str(error)))


def _is_valid(path: str) -> bool:
    return path.startswith("/") and "\0" not in path
