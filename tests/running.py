"""Real programs as plain processes."""

import contextlib
import subprocess

from tests.machine import programs


@contextlib.contextmanager
def llama_server(arguments):
    """Gives the log up to the moment that the server is ready, or dies."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([programs.llama("server"), *map(str, arguments)], **pipes) as server:
        try:
            log = b""
            for line in server.stdout:
                log += line
                if b"all slots are idle" in line:
                    break
            yield log.decode(errors="replace")
        finally:
            server.kill()
