"""The test machine's disk: Debian 13 with systemd, Podman, rpm, Cockpit, a registry and an ordinary user.

It is set up like RHEL wherever Debian allows: dbus-broker, firewalld, a volatile journal, NVIDIA's unit, and
bootc's read-only `/usr` and linked `/home`.

Packages are only unpacked. No package script runs, nothing is mounted and nothing enters a chroot;
the little set-up that the guest needs is in `guest/` and `_configure`.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.machine import images
from tests.machine.cache import cached
from tests.machine.smollm import smollm
from tests.machine.vm import Machine

PACKAGES = """
    base-files base-passwd bash dash coreutils grep sed findutils tar gzip util-linux mount login passwd
    libc-bin procps iproute2 kmod udev systemd systemd-sysv libpam-systemd dbus-broker dbus-user-session
    podman crun netavark nftables passt uidmap catatonit python3 python3-gi curl openssh-server
    docker-registry linux-image-cloud-amd64 rpm sudo cockpit-ws cockpit-bridge cockpit-system
    firewalld dnf dnf-plugins-core createrepo-c selinux-policy-default policycoreutils auditd
""".split()  # noqa: SIM905
GUEST = Path(__file__).with_name("guest")
USER = "op"
ENABLED = ["ssh", "systemd-networkd", "firewalld", "read-only-usr", "nvidia-cdi-refresh"]
# What the packages' scripts would have linked.
LINKS = {
    "etc/systemd/system/dbus.service": "/usr/lib/systemd/system/dbus-broker.service",
    "etc/systemd/user/dbus.service": "/usr/lib/systemd/user/dbus-broker.service",
    "usr/share/polkit-1/actions/org.fedoraproject.FirewallD1.policy": (
        "org.fedoraproject.FirewallD1.server.policy.choice"
    ),
}
MASKED = ["systemd-hwdb-update.service", "getty.target", "systemd-firstboot.service"]


def disk():
    """A folder with `disk.img`, `vmlinuz` and the SSH `key`."""
    settings = sorted(path for path in GUEST.rglob("*") if path.is_file())
    inputs = [
        Path(__file__),
        *settings,
        images.llama_archive().parent.name,
        smollm().parent.name,
    ]
    return cached("disk", inputs, _build)


def _build(folder):
    root = folder / "root"
    _unpack_debian(root)
    _configure(root, folder / "key")
    _compile_python(root)
    (root / "srv/models").mkdir(parents=True)
    shutil.copy(smollm(), root / "srv/models")
    shutil.copy(images.llama_archive(), root / "srv")
    shutil.move(next(root.glob("boot/vmlinuz-*")), folder / "vmlinuz")
    # Under fakeroot, files of an ordinary user go into the image as root's.
    as_root = ["fakeroot"] if os.geteuid() else []
    _run(*as_root, "mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk.img", "8G")
    shutil.rmtree(root)
    _import_images(folder)


def _unpack_debian(root):
    keyring = "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg"
    unpack_only = ["--mode=chrootless", "--variant=extract"]
    _run("mmdebstrap", "--quiet", *unpack_only, keyring, f"--include={','.join(PACKAGES)}", "trixie", root)


def _configure(root, key):
    shutil.copytree(GUEST, root, dirs_exist_ok=True)
    shutil.copy(root / "usr/share/base-passwd/passwd.master", root / "etc/passwd")
    shutil.copy(root / "usr/share/base-passwd/group.master", root / "etc/group")
    shutil.copy(root / "usr/share/libc-bin/nsswitch.conf", root / "etc")
    (root / "etc/machine-id").write_text("0123456789abcdef0123456789abcdef\n")
    (root / "home").rename(root / "var/home")
    for link, target in {**LINKS, "home": "var/home"}.items():
        (root / link).symlink_to(target)

    units = root / "etc/systemd/system"
    (units / "multi-user.target.wants").mkdir(exist_ok=True)
    for unit in (f"{name}.service" for name in ENABLED):
        folder = ".." if (units / unit).exists() else "/usr/lib/systemd/system"
        (units / "multi-user.target.wants" / unit).symlink_to(f"{folder}/{unit}")
    for unit in MASKED:
        (units / unit).symlink_to("/dev/null")

    for path in (key, root / "etc/ssh/ssh_host_ed25519_key"):
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path)
    shutil.copy(key.with_suffix(".pub"), root / "etc/ssh/authorized_keys")
    _run("depmod", "-b", root, next(root.glob("usr/lib/modules/*")).name)


def _compile_python(root):
    # Compiling under emulation takes minutes, so the guest's Python does it here, as a plain process.
    libraries = root / "usr/lib/x86_64-linux-gnu"
    python = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, root / "usr/bin/python3.13"]
    sources = [root / "usr/lib/python3.13", root / "usr/lib/python3"]
    _run(*python, "-IS", "-m", "compileall", "-qq", "-s", root, "-p", "/", *sources)


def _import_images(folder):
    with Machine(folder, keep_changes=True) as machine:
        import_llama = shlex.join(images.llama_import_command("/srv/llama.tar"))
        machine.run(
            f"""
            pwconv; grpconv; touch /etc/subuid /etc/subgid; with-writable-usr chmod u+s /usr/bin/new?idmap
            # Like RHEL's wheel, the group adm may use sudo and read the journal.
            useradd --create-home --groups adm --shell /bin/bash {USER}
            runuser --login {USER} --command {shlex.quote(import_llama)} &
            {import_llama}
            wait $!
            """,
            timeout_s=900,
        )
        machine.run(
            f"""
            rm /srv/llama.tar
            libraries=$(ldd /usr/bin/python3.13 /usr/lib/python3.13/lib-dynload/*.so |
                        grep -oE '/lib[^ ]+ \\(' | cut -d' ' -f1 | sort -u)
            tar -ch /usr/bin/python3 /usr/lib/python3.13 $libraries 2>/dev/null |
                podman import --quiet --change 'ENV PATH=/usr/bin' - {images.PYTHON_IMAGE}
            """,
            timeout_s=900,
        )
        machine.power_off()


def _run(*command):
    subprocess.run(command, check=True, env={**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin"})
