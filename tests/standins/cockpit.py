"""Serves the page, and passes its requests to a control socket, as Cockpit's bridge would."""

import contextlib
import socket
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.machine.cache import CHECKOUT


class _Bridge(SimpleHTTPRequestHandler):
    def translate_path(self, path):
        is_cockpit = path.endswith("cockpit.js")
        return str(
            Path(__file__).with_suffix(".js") if is_cockpit else CHECKOUT / "packaging/cockpit" / path[1:]
        )

    def do_GET(self):
        if not self.path.startswith("/v1/"):
            return super().do_GET()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.may_pass.wait(60)
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as daemon:
            daemon.connect(str(self.server.control_socket))
            daemon.sendall(f"{self.requestline}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
            while chunk := daemon.recv(65536):
                self.wfile.write(chunk)
        return None

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def cockpit(control_socket):
    """Without `may_pass`, the daemon seems frozen."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Bridge) as server:
        server.control_socket, server.may_pass = control_socket, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/index.html"
        server.may_pass.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.may_pass.set()
            server.shutdown()
