"""A disposable RHEL or Fedora host of your own in place of the test machine. The tests reboot it."""

import shlex
import time

from tests.machine import images
from tests.machine.disk import USER
from tests.machine.smollm import smollm
from tests.machine.vm import BOOT_TIMEOUT_S, Reachable


class RemoteMachine(Reachable):
    package_installer = "dnf install -y"

    def __init__(self, destination):
        self.destination = destination

    def __enter__(self):
        self.write("/srv/models/smol.gguf", smollm().read_bytes())
        self.write("/srv/llama.tar", images.llama_archive().read_bytes())
        command = shlex.join(images.llama_import_command("/srv/llama.tar"))
        command = f"podman image exists {images.LLAMA_IMAGE} || {command}"
        self.run(
            f"""
            ! test -e /var/lib/hostagent/state.db || {{ echo 'Its hostagent is in use.' >&2; exit 1; }}
            command -v podman || dnf install -y podman
            id {USER} || useradd --create-home {USER}
            {command}
            runuser --login {USER} --command {shlex.quote(command)}
            """,
            timeout_s=1800,
        )
        return self

    def __exit__(self, *_):
        pass

    def ssh_command(self, script, *options):
        return [
            "ssh",
            "-oBatchMode=yes",
            "-oConnectTimeout=5",
            *options,
            self.destination,
            f"set -e\n{script}",
        ]

    def reboot(self):
        boot_id = "cat /proc/sys/kernel/random/boot_id"
        before, deadline = self.run(boot_id).stdout, time.monotonic() + 2 * BOOT_TIMEOUT_S
        self.run("systemctl reboot", check=False)
        while self.run(boot_id, check=False).stdout in ("", before):
            assert time.monotonic() < deadline, "The host didn't come back."
            time.sleep(2)
