"""Installs this checkout in the test machine, as the README says to."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.machine.cache import CHECKOUT
from tests.machine.disk import SITE_PACKAGES
from tests.machine.tiny import write_tiny


def copy_package(machine):
    """pip runs here, since it takes minutes under emulation."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, f"--target={folder}", CHECKOUT], check=True, capture_output=True)
        archive = subprocess.run(["tar", "-c", "-C", folder, "."], check=True, capture_output=True).stdout
        machine.write("/srv/models/tiny.gguf", write_tiny(Path(folder, "tiny.gguf")).read_bytes())
    machine.run(
        f"""
        cd /{SITE_PACKAGES}
        rm -rf hostagent
        tar -x --no-same-owner --no-overwrite-dir
        python3 -m compileall -q hostagent
        sed '1c #!/usr/bin/python3' bin/hostagent | install -D /dev/stdin /usr/local/bin/hostagent
        """,
        stdin=archive,
    )


def install(machine):
    copy_package(machine)
    machine.run(
        f"""
        cd /{SITE_PACKAGES}/share/hostagent
        install -D -m 644 hostagent.sysusers /etc/sysusers.d/hostagent.conf && systemd-sysusers
        cp units/hostagent* /etc/systemd/system/
        systemctl enable --now hostagent.service
        sync
        """
    )
