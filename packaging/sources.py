"""Gathers what rpmbuild needs into one folder, so that the build itself needs no network."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import unearth

from hostagent import __version__

PACKAGING = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hostagent-rpm"
# One source RPM serves RHEL 9 and 10 (Python 3.12) and current Fedora, on both architectures.
WANTED = re.compile(
    r"-none-any\.whl$|-(cp31[2-5]-cp31[2-5]|cp3\d+-abi3)-\S*manylinux\S*_(x86_64|aarch64)\.whl$"
    r"|^pygobject-.*\.tar\.gz$"
)


def pins() -> Iterator[tuple[str, list[str]]]:
    for lock in ("bundled.lock", "build.lock"):
        for line in (PACKAGING / lock).read_text().replace("\\\n", "").splitlines():
            if not line.startswith("#"):
                yield line.split()[0], re.findall(r"sha256:(\w+)", line)


def fetch(pin: tuple[str, list[str]]) -> list[Path]:
    requirement, hashes = pin
    finder = unearth.PackageFinder(ignore_compatibility=True)
    files = []
    for package in finder.find_matches(requirement, hashes={"sha256": hashes}):
        if WANTED.search(package.link.filename):
            files.append(file := CACHE / package.link.filename)
            if not file.exists() or _sha256(file) not in hashes:
                with finder.session.get_stream(package.link.normalized) as response:
                    file.write_bytes(b"".join(response.iter_bytes()))
            if _sha256(file) not in hashes:
                sys.exit(f"{file.name} doesn't have a hash that its lock file lists.")
    if not files:
        sys.exit(f"The package index has no usable file for {requirement}.")
    return files


def _sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def main(folder: Path) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        fetched = sorted(file for files in pool.map(fetch, pins()) for file in files)
    with tarfile.open(folder / f"hostagent-{__version__}-vendor.tar", "w") as archive:
        for file in fetched:
            archive.add(file, f"vendor/{file.name}")

    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=PACKAGING.parent, text=True).split("\0")
    with tarfile.open(folder / f"hostagent-{__version__}.tar.gz", "w:gz") as archive:
        for name in names:
            if (file := PACKAGING.parent / name).is_file():
                archive.add(file, f"hostagent-{__version__}/{name}")
    for name in ("hostagent.sysusers", "bundled.lock"):
        shutil.copy(PACKAGING / name, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
