"""What the real Quadlet generator makes of a unit."""

import codecs
import os
import re
import subprocess

from tests.machine import programs


def generate(folder, text):
    """The service that the real generator makes."""
    (folder / "model@x.container").write_text(text)
    environment = {**os.environ, "QUADLET_UNIT_DIRS": str(folder), "PODMAN": "/usr/bin/podman"}
    command = [programs.quadlet(), "-dryrun", "-no-kmsg-log"]
    return subprocess.run(command, env=environment, check=True, capture_output=True).stdout.decode()


def command_line(service):
    """ExecStart as systemd reads it. The system tier checks this reading inside a real container."""
    (line,) = re.findall(r"^ExecStart=(.*)", service, re.MULTILINE)
    words = [
        codecs.escape_decode(it[1:-1].encode())[0].decode() if it[0] == '"' else it for it in line.split(" ")
    ]
    return [
        re.sub(r"([%$])(.?)", lambda it: it[1] if it[1] == it[2] else "<expanded>", word) for word in words
    ]
