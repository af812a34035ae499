"""Our units, as systemd 252 of RHEL 9 reads them. `verify` needs no running systemd."""

import os
import re
import shutil
import subprocess

import pytest

from hostagent import quadlet
from tests.generator import generate
from tests.machine import programs
from tests.machine.cache import CHECKOUT
from tests.machine.disk import GUEST
from tests.samples import VLLM, revision_of

UNITS = CHECKOUT / "units"


def complaints(folder, *arguments):
    """It exits with 0 despite a cycle or an unknown key, so only its words count."""
    root = programs.systemd_252()
    libraries = [root / name for name in ("lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu")]
    search_path = ":".join(map(str, [*libraries, libraries[1] / "systemd"]))
    analyze = [
        libraries[0] / "ld-linux-x86-64.so.2",
        "--library-path",
        search_path,
        root / "usr/bin/systemd-analyze",
    ]
    assert subprocess.check_output([*analyze, "--version"], text=True).startswith("systemd 252")
    own = root / ("usr/lib/systemd/user" if "--user" in arguments else "lib/systemd/system")
    variables = {"SYSTEMD_UNIT_PATH": f"{folder}:{own}", "XDG_RUNTIME_DIR": str(folder), "HOME": str(folder)}
    command = [*analyze, "verify", "--man=no", *arguments]
    result = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    # The programs that the units start aren't installed here.
    return [line for line in result.stderr.splitlines() if "is not executable" not in line]


@pytest.mark.online
@pytest.mark.parametrize("scope", ["--system", "--user"])
def test_the_shipped_units_have_no_key_that_is_too_new(tmp_path, scope):
    shipped = [file for file in (UNITS / "user" if scope == "--user" else UNITS).iterdir() if file.is_file()]
    for file in shipped:
        shutil.copy(file, tmp_path)
    (drop_in := tmp_path / "hostagent-gateway@main.socket.d/port.conf").parent.mkdir()
    drop_in.write_text("[Socket]\nListenStream=8000\n")
    assert complaints(tmp_path, scope, *(file.name.replace("@", "@main") for file in shipped)) == []


@pytest.mark.online
def test_a_model_starts_at_boot_after_nvidia_s_refresh_and_the_boot_does_not_wait_for_it(tmp_path):
    text = generate(tmp_path, quadlet.render(revision_of(VLLM), {}, tmp_path, at_boot=True))
    (tmp_path / "model@x.service").write_text(text.partition("\n")[2])
    shutil.copy(GUEST / "etc/systemd/system/nvidia-cdi-refresh.service", tmp_path)
    (wants := tmp_path / "multi-user.target.wants").mkdir()
    for unit in ("model@x.service", "nvidia-cdi-refresh.service"):
        (wants / unit).symlink_to(f"../{unit}")

    # The model follows a service that follows the target. If the target waited for it, that would be a cycle.
    assert "After=nvidia-cdi-refresh.service" in text
    assert complaints(tmp_path, "multi-user.target", "model@x.service") == []


def test_no_unit_mounts_over_a_socket_which_selinux_forbids():
    for file in UNITS.rglob("*.service"):
        assert not re.search(r"(?m)^\w+Paths=.*\.sock", file.read_text()), file
