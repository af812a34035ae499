"""The key that servers behind a gateway get. It stays in files that only the daemon's user can read."""

import secrets
import threading
from pathlib import Path

from hostagent.findings import Failure
from hostagent.host.disk import replace_file
from hostagent.quadlet import key_file

_making = threading.Lock()


def provide(state: Path, variable: str) -> str:
    """Gives the key in the variable's file, which it writes the first time."""
    file = key_file(state, variable)
    try:
        with _making:
            if not file.exists():
                file.parent.mkdir(mode=0o700, exist_ok=True)
                replace_file(file, f"{variable}={secrets.token_urlsafe(32)}\n".encode())
        return file.read_text().strip().partition("=")[2]
    except OSError as error:
        message = f"Can't keep the servers' key in {file}: {error.strerror}."
        raise Failure.of("state-unusable", message, "Check that its disk has room.") from error
