"""A private Multi-Process Service daemon.

Without MPS, processes on one GPU take turns, and every wait for a peer costs milliseconds.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator

_CONTROL = "nvidia-cuda-mps-control"
_PATIENCE_SECONDS = 30


@contextlib.contextmanager
def private_daemon() -> Iterator[dict[str, str | None]]:
    """Yields the changes that a client's environment needs: none if there is no daemon to use."""
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ or not shutil.which(_CONTROL):
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="cupy-ep-mps-", ignore_cleanup_errors=True) as folder:
        settings = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        if not _control(settings, "-d"):
            yield {}
            return
        try:
            # The daemon has applied CUDA_VISIBLE_DEVICES; a client must not apply it again.
            yield {**settings, "CUDA_VISIBLE_DEVICES": None}
        finally:
            if not _control(settings, command="quit\n"):
                _control(settings, command="quit -t 1\n")


def _control(settings: dict[str, str], *flags: str, command: str = "") -> bool:
    try:
        subprocess.run(
            [_CONTROL, *flags],
            input=command.encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | settings,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return False
    return True
