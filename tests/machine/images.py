"""Root file systems for `podman import`, so that no public registry is needed."""

import re
import subprocess
import tarfile
from pathlib import Path

from tests.machine import programs
from tests.machine.cache import cached

LLAMA_IMAGE = "localhost/llama-server:test"
PYTHON_IMAGE = "localhost/python:test"

# MKL opens these at run time, so ldd doesn't list them.
MKL_PARTS = ["core", "def", "avx2", "intel_lp64", "sequential"]
LLAMA_SETTINGS = [
    'ENTRYPOINT ["/app/bin/llama-server"]',
    "ENV MKL_THREADING_LAYER=SEQUENTIAL",
    "ENV MKL_ENABLE_INSTRUCTIONS=AVX2",
]


def llama_archive():
    return cached("llama-image", [Path(__file__), programs.prefix().name], _pack_llama) / "llama.tar"


def llama_import_command(archive):
    changes = [f"--change={setting}" for setting in LLAMA_SETTINGS]
    return ["podman", "import", "--quiet", *changes, str(archive), LLAMA_IMAGE]


def _pack_llama(folder):
    prefix, server = programs.prefix(), programs.llama("server")
    listing = subprocess.run(["ldd", server], check=True, capture_output=True, text=True).stdout
    libraries = [Path(path) for path in re.findall(r"(/\S+) \(0x", listing)]
    libraries += [prefix / f"lib/libmkl_{part}.so.3" for part in MKL_PARTS]
    with tarfile.open(folder / "llama.tar", "w", dereference=True) as archive:
        archive.add(server, "app/bin/llama-server")
        for library in libraries:
            is_loader = library.name.startswith("ld-linux")
            archive.add(library, str(library) if is_loader else f"app/lib/{library.name}")
