"""Quadlet files on disk. Only files that start with hostagent's marker are ever changed."""

import os
import re
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

from hostagent import quadlet
from hostagent.findings import Refused
from hostagent.host.disk import replace_file

GENERATORS = (
    Path("/usr/libexec/podman/quadlet"),
    Path("/usr/lib/systemd/system-generators/podman-system-generator"),
)


class UnitFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def file(self, profile: str) -> Path:
        return self.path / quadlet.file_name(profile)

    def read(self, profile: str) -> str | None:
        """The file's text, if hostagent wrote it."""
        file = self.file(profile)
        try:
            text = file.read_bytes().decode(errors="replace")
        except OSError:
            return None
        return text if text.startswith(quadlet.MARKER) and not file.is_symlink() else None

    def stamp(self, profile: str) -> tuple[int, int, int] | None:
        """Changes when the file does."""
        try:
            status = os.lstat(f"{self.path}/{quadlet.file_name(profile)}")
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns, status.st_size

    def is_foreign(self, profile: str) -> bool:
        return os.path.lexists(self.file(profile)) and self.read(profile) is None

    def profiles(self) -> list[str]:
        names = os.listdir(self.path) if self.path.is_dir() else []  # noqa: PTH208
        return [found[1] for name in names if (found := re.fullmatch(quadlet.file_name("(.+)"), name))]

    def write(self, profile: str, text: str) -> bool:
        """Whether anything changed."""
        if self.read(profile) == text or self.is_foreign(profile):
            return False
        replace_file(self.file(profile), text.encode())
        return True

    def remove(self, profile: str) -> bool:
        if self.read(profile) is None:
            return False
        self.file(profile).unlink()
        return True


def install_wait_ready(state: Path) -> None:
    """A copy, so that models still start while hostagent is being upgraded or after it is removed."""
    script = resources.files(__package__).joinpath("wait-ready").read_bytes()
    copy = state / "wait-ready"
    if not copy.exists() or copy.read_bytes() != script:
        replace_file(copy, script)


def find_generator() -> Path:
    return next((path for path in GENERATORS if path.exists()), GENERATORS[0])


def check_with_generator(generator: Path, scratch: Path, profile: str, text: str) -> None:
    """A file that Quadlet rejects yields no unit, and the reload still succeeds; so ask first."""
    try:
        with tempfile.TemporaryDirectory(prefix="hostagent-", dir=scratch) as folder:
            UnitFolder(Path(folder)).file(profile).write_text(text, encoding="utf-8")
            environment = {**os.environ, "QUADLET_UNIT_DIRS": folder}
            result = subprocess.run(
                [generator, "-dryrun", "-no-kmsg-log"], env=environment, capture_output=True, timeout=60
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refused.of(
            "quadlet-missing", f"Can't run Quadlet: {error}.", "Install Podman 5.3 or later."
        ) from error
    if result.returncode:
        cause = " ".join(
            line for line in result.stderr.decode(errors="replace").splitlines() if "Loading" not in line
        )
        raise Refused.of(
            "unit-rejected", f"Quadlet rejects the unit: {cause}", "Install Podman 5.3 or later."
        )
