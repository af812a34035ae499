import contextlib
import os
import socket
import subprocess
import time

from tests.machine import programs
from tests.machine.cache import CHECKOUT
from tests.machine.tiny import write_tiny
from tests.machine.vm import free_port


def wait_ready(main_pid, port, path="/health"):
    command = ["/bin/bash", CHECKOUT / "hostagent/host/wait-ready", "127.0.0.1", str(port), path]
    # With no PATH, any program that it tried to run would fail.
    return subprocess.Popen(command, env={"MAINPID": str(main_pid), "PATH": "/nonexistent"})


def test_it_succeeds_on_an_answer_and_fails_when_the_server_dies(tmp_path):
    port = free_port()
    command = [programs.llama("server"), "-m", write_tiny(tmp_path / "tiny.gguf"), "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        never_ready = wait_ready(server.pid, port, "/no-such-route")
        try:
            assert wait_ready(server.pid, port).wait(timeout=60) == 0
            assert never_ready.poll() is None
        finally:
            server.kill()
    assert never_ready.wait(timeout=60) == 1


def test_a_slow_answer_is_waited_for():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        wait_ready(os.getpid(), server.getsockname()[1]) as waiting,
    ):
        with server.accept()[0] as connection:
            time.sleep(0.5)
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with contextlib.suppress(subprocess.TimeoutExpired):
                waiting.wait(10)
        waiting.kill()
    assert waiting.returncode == 0
