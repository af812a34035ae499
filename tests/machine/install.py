"""Builds this checkout's RPM, and installs it in the test machine."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.machine.cache import CHECKOUT, cached
from tests.machine.tiny import write_tiny


def packages(release=1):
    """A folder with the source and binary RPMs."""

    def build(folder):
        command = [CHECKOUT / "scripts/rpm", "--define", f"release_number {release}"]
        subprocess.run(command, check=True, env={**os.environ, "HOSTAGENT_DIST": str(folder)})

    folders = [CHECKOUT / name for name in ("hostagent", "packaging", "units", "profiles", "docs")]
    files = [it for folder in folders for it in folder.rglob("*") if it.is_file() and it.suffix != ".pyc"]
    return cached(f"rpm{release}", [CHECKOUT / "hostagent.spec", *sorted(files)], build)


def packages_of(commit):
    """An earlier release's, as its own script builds them."""

    def build(folder):
        with tempfile.TemporaryDirectory() as clone:
            script = f"git clone -q {CHECKOUT} . && git checkout -q {commit} && scripts/rpm"
            subprocess.run(
                script, shell=True, cwd=clone, check=True, env={**os.environ, "HOSTAGENT_DIST": str(folder)}
            )

    return cached(f"rpm-{commit}", [commit], build)


def copy_packages(machine, release=1, folder=None):
    machine.run("rm -rf /srv/rpms")
    for file in (folder or packages(release)).glob("*.rpm"):
        if not file.name.endswith(".src.rpm"):
            machine.write(f"/srv/rpms/{file.name}", file.read_bytes())


def copy_model(machine):
    with tempfile.TemporaryDirectory() as folder:
        machine.write("/srv/models/tiny.gguf", write_tiny(Path(folder, "tiny.gguf")).read_bytes())


def install_package(machine):
    copy_packages(machine)
    copy_model(machine)
    machine.run(f"{machine.package_installer} /srv/rpms/*.rpm; sync", timeout_s=900)


def install(machine):
    install_package(machine)
    machine.run("systemctl enable --now hostagent.service; sync")
