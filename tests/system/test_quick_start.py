"""The quick start, word for word, each time in a fresh machine.

The machine has no network, so its `scripts/rpm` only hands over what the real script has built here.
"""

import shlex
import subprocess

import pytest

from tests.machine.cache import CHECKOUT
from tests.machine.disk import USER, disk
from tests.machine.install import copy_model, copy_packages
from tests.machine.manual import commands_under
from tests.machine.operator import HAND_SCRIPT, Operator
from tests.machine.rhel_repositories import provide_repositories
from tests.machine.vm import Machine

HAND_OVER = "#!/bin/sh\nmkdir dist && cp /srv/rpms/* dist\n"


@pytest.mark.parametrize(
    ("user", "heading"),
    [
        pytest.param("root", "Move a model over", marks=pytest.mark.system),
        pytest.param(USER, "As an ordinary user", marks=pytest.mark.matrix),
    ],
)
def test_the_quick_start_works_as_it_is_written(user, heading):
    def log_in_and_run(script):
        command = f"runuser --login {user} --command {shlex.quote(f'set -e; cd /srv/clone; {script}')}"
        return machine.run(command, timeout_s=1200).stdout

    with Machine(disk()) as machine:
        clone = subprocess.check_output(["git", "archive", "--prefix=clone/", "HEAD"], cwd=CHECKOUT)
        machine.run("tar -xC /srv; mount -o remount,bind,rw /usr", stdin=clone)
        machine.write("/srv/clone/scripts/rpm", HAND_OVER, mode="755")
        machine.write("/srv/clone/run-model.sh", HAND_SCRIPT, mode="755")
        copy_packages(machine)
        copy_model(machine)
        provide_repositories(machine)
        machine.run(f"chown -R {user} /srv/clone")

        # The model is started in the same login, since nothing yet keeps it running after a logout.
        by_hand = "./run-model.sh; until curl -sf 127.0.0.1:8000/health; do sleep 1; done\n"
        output = log_in_and_run(
            by_hand + commands_under("quick-start", "Install") + commands_under("quick-start", heading)
        )
        print(output)

        assert "ok a trial run" in output
        assert Operator(machine).answering() == "by-hand"
        assert log_in_and_run("podman ps --format {{.Names}}").split() == ["model-handmade"]
        assert "handmade is serving" in log_in_and_run("hostagent status")
