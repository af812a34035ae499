import os
import subprocess
import tarfile
import tomllib

import pytest
from packaging.requirements import Requirement

from hostagent import __version__
from tests.machine.cache import CHECKOUT
from tests.machine.install import packages


def test_the_spec_and_the_lock_follow_the_project():
    assert f"Version:        {__version__}\n" in (CHECKOUT / "hostagent.spec").read_text()
    lines = (CHECKOUT / "packaging/bundled.lock").read_text().splitlines()
    locked = dict(line.split()[0].split("==") for line in lines if "==" in line)
    for text in tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]:
        wanted = Requirement(text)
        assert locked[wanted.name.replace("_", "-")] in wanted.specifier


@pytest.mark.online
def test_rpmlint_finds_nothing_that_is_not_explained():
    files = sorted(packages().glob("*.rpm"))
    command = ["rpmlint", "--strict", "--config", CHECKOUT / "packaging/rpmlint.toml", *files]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and " 0 errors, 0 warnings" in result.stdout, result.stdout


@pytest.mark.online
def test_the_source_rpm_has_a_wheel_for_every_target(tmp_path):
    (source,) = packages().glob("*.src.rpm")
    subprocess.run(["rpm", "--install", "--nodeps", "--define", f"_topdir {tmp_path}", source], check=True)
    with tarfile.open(next(tmp_path.glob("SOURCES/*-vendor.tar"))) as archive:
        names = " ".join(
            name for name in archive.getnames() if "pydantic_core" in name or "pygobject" in name
        )
    assert all(f"{it}-{it}-" in names for it in ("cp312", "cp313", "cp314", "cp315"))
    assert "aarch64" in names and "pygobject" in names


@pytest.mark.online
@pytest.mark.parametrize("rhel", [9, 10])
def test_the_spec_parses_in_a_bare_clone_and_requires_nothing_from_codeready_builder(tmp_path, rhel):
    def query(kind):
        macros = [
            "--load",
            "packaging/debian.macros",
            "--define",
            "python3 python3",
            "--define",
            f"rhel {rhel}",
        ]
        command = ["rpmspec", *macros, "--query", kind, "hostagent.spec"]
        variables = {**os.environ, "HOME": str(tmp_path)}
        return subprocess.check_output(command, cwd=CHECKOUT, env=variables, text=True).split()

    assert ("python3.12-devel" if rhel == 9 else "python3-devel") in query("--buildrequires")
    assert "podman" in query("--requires") and "catatonit" not in query("--requires")


@pytest.mark.online
def test_the_built_package_names_what_it_bundles():
    (package,) = packages().glob("hostagent-*64.rpm")
    assert "bundled(python3dist(pydantic))" in subprocess.check_output(
        ["rpm", "-qp", "--provides", package], text=True
    )
