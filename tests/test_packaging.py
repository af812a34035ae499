import os
import subprocess
import sys

import pytest

from tests.machine.cache import CHECKOUT

pytestmark = pytest.mark.online


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_works_outside_the_checkout(tmp_path, folder, source):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    package = f"git+file://{CHECKOUT}"
    if source == "wheel":
        run(venv / "bin/pip", "wheel", "--quiet", "--no-deps", CHECKOUT)
        (package,) = tmp_path.glob("*.whl")
    run(venv / "bin/pip", "install", "--quiet", "--no-compile", package)

    share = venv / "share/hostagent"
    unit = run(venv / "bin/hostagent", "--user", "--config", share / "profiles/cpu", "render", "smol-2k")
    assert "ContainerName=model-smol-2k" in unit
    assert (share / "units/hostagent.socket").exists()
    assert list(venv.glob("lib/*/site-packages/hostagent/host/wait-ready"))
