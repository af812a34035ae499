"""Servers for the length of a test."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
import urllib.request

from tests.machine import programs
from tests.machine.vm import free_port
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


@contextlib.contextmanager
def listening(command, health_url, within_s=180, **options):
    """A program, once it answers. Its `log` gives what it has written."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, process_group=0, **options) as process,
    ):
        process.log = lambda: os.pread(log.fileno(), 99_999, 0).decode(errors="replace")
        try:
            deadline = time.monotonic() + within_s
            while not _answers(health_url):
                assert process.poll() is None and time.monotonic() < deadline, process.log()
                time.sleep(0.1)
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def litellm(configuration_file, **variables):
    """Gives its URL. Its master key is sk-master."""
    port, program = free_port(), programs.python_tool("litellm[proxy]==1.108.22") / "bin/litellm"
    command = [program, "--config", configuration_file, "--host", "127.0.0.1", "--port", str(port)]
    own = {"LITELLM_MASTER_KEY": "sk-master", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
    with listening(
        command, f"http://127.0.0.1:{port}/health/liveliness", env={**os.environ, **own, **variables}
    ):
        yield f"http://127.0.0.1:{port}"


def _answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False
