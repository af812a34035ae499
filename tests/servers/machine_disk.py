"""The test machine's disk with a real vLLM image and SmolLM2's checkpoint added."""

import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.machine.cache import cached
from tests.machine.disk import disk as plain_disk
from tests.machine.smollm import checkpoint_of
from tests.machine.vm import Machine
from tests.servers import images

IMAGE, MODEL = "localhost/vllm-cpu:test", "/srv/models/smollm2"
# vLLM runs these, and conda-forge's programs want the C library's other parts.
PROGRAMS = ("/bin/sh", "/usr/bin/lscpu", "/usr/bin/uname")
C_LIBRARY = r"lib(m|mvec|dl|pthread|rt|util|resolv)\.so\.\d"
UNUSED = re.compile(r"/(include|tests|conda-meta)$|\.(a|cubin)$|libmkl_(avx512|avx10|mc3|vml_avx512)")


def disk(release):
    image, plain = images.vllm(release), plain_disk()
    return cached(
        "vllm-disk", [Path(__file__), image, plain.name], lambda folder: _build(folder, image, plain)
    )


def _build(folder, image, plain):
    _run("cp", "--sparse=always", *(plain / name for name in ("disk.img", "vmlinuz", "key")), folder)
    _run("/usr/sbin/e2fsck", "-fp", folder / "disk.img")
    _run("/usr/sbin/resize2fs", folder / "disk.img", "20G")
    checkpoint = checkpoint_of()
    files = {file: f"{MODEL}/{file.name}" for file in checkpoint.glob("*.*")}
    files[_pack(image, folder / "scratch")] = "/srv/vllm.tar"
    # Copying through the emulated network would take minutes.
    for request in (f"mkdir {MODEL}", *(f"write {source} {target}" for source, target in files.items())):
        _run("/usr/sbin/debugfs", "-w", "-R", request, folder / "disk.img")
    shutil.rmtree(folder / "scratch")

    changes = [f"--change=ENV {name}={value}" for name, value in {**image.env, "USER": "root"}.items()]
    with Machine(folder, keep_changes=True) as machine:
        machine.run(
            shlex.join(["podman", "import", "--quiet", *changes, "/srv/vllm.tar", IMAGE]), timeout_s=3600
        )
        machine.run("rm /srv/vllm.tar")
        machine.power_off()


def _pack(image, folder):
    (temporary := folder / "tmp").mkdir(parents=True)
    listing = subprocess.run(["ldd", *PROGRAMS], check=True, capture_output=True, text=True).stdout
    libraries = {Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}
    (libc,) = (library for library in libraries if library.name == "libc.so.6")
    libraries |= {file for file in libc.parent.iterdir() if re.fullmatch(C_LIBRARY, file.name)}
    with tarfile.open(folder / "vllm.tar", "w") as archive:
        archive.add(temporary, "tmp")
        for file in (*map(Path, PROGRAMS), *libraries):
            archive.add(file.resolve(), file)
        for prefix in image.folders:
            archive.add(prefix, filter=lambda entry: None if UNUSED.search(entry.name) else entry)
    return folder / "vllm.tar"


def _run(*command):
    subprocess.run(command, check=True)
