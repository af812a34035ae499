"""Gathers a server image and a model, and runs `scripts/demo-steps` here or in the test machine."""

import subprocess
import sys
import tempfile

from tests.machine import images
from tests.machine.cache import CHECKOUT
from tests.machine.disk import disk
from tests.machine.install import install_package
from tests.machine.smollm import smollm
from tests.machine.vm import Machine

STEPS = CHECKOUT / "scripts/demo-steps"
GUEST_COMMAND = f"demo-steps /usr/bin/hostagent /srv/models/smol.gguf {images.LLAMA_IMAGE}"


def copy_steps(machine):
    machine.write("/usr/local/bin/demo-steps", STEPS.read_bytes(), mode="755")


def in_machine():
    with Machine(disk()) as machine:
        install_package(machine)
        copy_steps(machine)
        terminal = ["-t"] if sys.stdin.isatty() else []
        return subprocess.run(machine.ssh_command(GUEST_COMMAND, *terminal)).returncode


def here():
    with tempfile.TemporaryDirectory() as venv:
        # The daemon needs the distribution's PyGObject.
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--system-site-packages", venv], check=True)
        subprocess.run([f"{venv}/bin/pip", "install", "--quiet", CHECKOUT], check=True)
        command = images.llama_import_command(images.llama_archive())
        image_id = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
        try:
            return subprocess.run([STEPS, f"{venv}/bin/hostagent", smollm(), images.LLAMA_IMAGE]).returncode
        finally:
            subprocess.run(["podman", "rmi", "--force", image_id], stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    sys.exit({"here": here, "machine": in_machine}[sys.argv[1]]())
