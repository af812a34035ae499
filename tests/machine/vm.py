"""A QEMU guest, reached by SSH on loopback. It can reach nothing outside itself."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BOOT_TIMEOUT_S = 300
BOOT_ATTEMPTS = 4
KERNEL_OPTIONS = "root=/dev/nvme0n1 rw console=ttyS0 quiet panic=-1 mitigations=off audit=0 net.ifnames=0"
# At fixed addresses the emulator can reuse code that it has translated. The rest spare it work on each page.
FOR_SPEED = "norandmaps no5lvl nopku init_on_alloc=0"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Reachable:
    """What a machine with an `ssh_command` can do."""

    for_usr = ""
    """Comes before a command that writes under /usr."""

    def run(self, script, check=True, stdin=b"", timeout_s=300):
        result = subprocess.run(self.ssh_command(script), input=stdin, capture_output=True, timeout=timeout_s)
        result.stdout, result.stderr = (
            text.decode(errors="replace") for text in (result.stdout, result.stderr)
        )
        if check and result.returncode:
            raise RuntimeError(f"{script}\nexited with {result.returncode}:\n{result.stdout}{result.stderr}")
        return result

    def write(self, path, content, mode="644"):
        data = content.encode() if isinstance(content, str) else content
        prefix = self.for_usr if str(path).startswith("/usr/") else ""
        self.run(f"{prefix} install -D -m {mode} /dev/stdin {shlex.quote(str(path))}", stdin=data)

    def read(self, path):
        return subprocess.run(self.ssh_command(f"cat {path}"), capture_output=True, check=True).stdout

    @contextlib.contextmanager
    def tunnel(self, port):
        """Gives a loopback port of this machine that leads to one there."""
        own = free_port()
        forward = ("-oControlPath=none", "-L", f"127.0.0.1:{own}:127.0.0.1:{port}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(self.ssh_command("echo; cat", *forward), **pipes) as ssh:
            try:
                ssh.stdout.readline()
                yield own
            finally:
                ssh.kill()


class Machine(Reachable):
    for_usr = "with-writable-usr"
    # Debian's packages aren't in rpm's database.
    package_installer = f"{for_usr} rpm --upgrade --nodeps"

    def __init__(self, disk_folder, keep_changes=False, memory="4G"):
        # Emulating two CPUs, QEMU 7.2 now and then trips the kernel as it patches its own code. So only the
        # disk's short build has two, and tests use the cores by running two machines.
        self.cpus = 2 if keep_changes else 1
        self.disk_folder, self.memory = disk_folder, memory
        self.scratch = Path(tempfile.mkdtemp(prefix="hostagent-vm-"))
        self.ssh_port = free_port()
        self.qemu, self.kernel_options = None, f"{KERNEL_OPTIONS} {FOR_SPEED}"
        base = disk_folder / "disk.img"
        if keep_changes:
            self.drive = f"file={base},format=raw"
        else:
            overlay = self.scratch / "overlay.qcow2"
            subprocess.run(
                ["qemu-img", "create", "-qf", "qcow2", "-F", "raw", "-b", base, overlay], check=True
            )
            self.drive = f"file={overlay},format=qcow2"

    def __enter__(self):
        try:
            self.boot()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.qemu and self.qemu.poll() is not None:
            print((self.scratch / "console.log").read_text(errors="replace")[-4000:], file=sys.stderr)
        if self.qemu:
            self.cut_power()
        # ssh removes its own socket at the same moment.
        shutil.rmtree(self.scratch, ignore_errors=True)

    def boot(self):
        for _ in range(BOOT_ATTEMPTS):
            self._start_qemu()
            deadline = time.monotonic() + BOOT_TIMEOUT_S
            while self.qemu.poll() is None and time.monotonic() < deadline:
                if self.run("true", check=False).returncode == 0:
                    return
                time.sleep(1)
            self.cut_power()
            if "Kernel panic" not in (console := (self.scratch / "console.log").read_text(errors="replace")):
                break
        raise RuntimeError(f"The test machine didn't boot:\n{console[-4000:]}")

    def _start_qemu(self):
        accelerator = os.environ.get("HOSTAGENT_TEST_ACCEL", "tcg")
        self.qemu = subprocess.Popen(
            [
                "qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot",
                "-machine", "q35", "-accel", accelerator, "-cpu", "max", "-smp", str(self.cpus),
                "-m", self.memory,
                "-kernel", self.disk_folder / "vmlinuz", "-append", self.kernel_options,
                # This kernel has NVMe built in, so it needs no initrd.
                "-drive", f"{self.drive},if=none,id=disk", "-device", "nvme,drive=disk,serial=root",
                "-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{self.ssh_port}-:22",
                "-device", "virtio-net-pci,netdev=net,romfile=", "-device", "virtio-rng-pci",
                "-serial", f"file:{self.scratch}/console.log",
            ],
            stdin=subprocess.DEVNULL,
        )  # fmt: skip

    def power_off(self):
        self.run("systemctl poweroff", check=False)
        self.qemu.wait(timeout=BOOT_TIMEOUT_S)

    def reboot(self):
        self.power_off()
        self.boot()

    def cut_power(self):
        self.qemu.kill()
        self.qemu.wait()

    def ssh_command(self, script, *options):
        settings = {
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
            "LogLevel": "ERROR",
            "BatchMode": "yes",
            "ConnectTimeout": "5",
            "ControlMaster": "auto",
            "ControlPath": self.scratch / "ssh",
            "ControlPersist": "yes",
        }
        return [
            "ssh",
            "-F",
            "none",
            "-i",
            self.disk_folder / "key",
            "-p",
            str(self.ssh_port),
            *options,
            *(f"-o{name}={value}" for name, value in settings.items()),
            "root@127.0.0.1",
            f"set -e\n{script}",
        ]
