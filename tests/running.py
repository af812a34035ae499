"""Servers for the length of a test."""

import contextlib
import subprocess
import threading

from tests.machine import programs
from tests.standins import vllm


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
            # Unread, the pipe would fill and stop the server.
            threading.Thread(target=server.stdout.read, daemon=True).start()
            yield log.decode(errors="replace")
        finally:
            server.kill()


@contextlib.contextmanager
def vllm_standin(port=0, traits=dict):
    """In this process, and with no delays."""
    with vllm.Server(("127.0.0.1", port), "org/model", traits, token_s=0) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
