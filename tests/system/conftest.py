import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.machine.disk import disk
from tests.machine.gpu import install_gpu
from tests.machine.install import install_package, packages
from tests.machine.operator import Operator, Rootless, llama
from tests.machine.remote import RemoteMachine
from tests.machine.vm import Machine
from tests.machine.workstation import Workstation

# Until the next boot. They slow each reload, and have nothing to do there.
WITHOUT_OTHER_GENERATORS = """
    mkdir -p /run/systemd/system-generators; cd /usr/lib/systemd/system-generators
    for name in systemd-*; do ln -s /dev/null /run/systemd/system-generators/$name; done
"""


@pytest.fixture(scope="session")
def machine():
    """With the package installed, and nothing else done."""
    own_host = os.environ.get("HOSTAGENT_TEST_HOST")
    with ThreadPoolExecutor() as pool:
        built = pool.submit(packages)
        with RemoteMachine(own_host) if own_host else Machine(disk()) as machine:
            if not own_host:
                machine.run(WITHOUT_OTHER_GENERATORS)
            built.result()
            install_package(machine)
            yield machine


def set_up(operator):
    operator.run("systemctl enable --now hostagent.service; sync")
    for name in "ab":
        operator.write_profile(name, llama(name))
    return operator


@pytest.fixture(scope="session")
def operator(machine):
    return set_up(Operator(machine))


@pytest.fixture(scope="session")
def rootless(machine):
    user = set_up(Rootless(machine))
    user.write_profile("host", {"port": user.port})
    return user


@pytest.fixture
def host(operator):
    """The profile `a` is committed and serving."""
    return operator.serving("a")


@pytest.fixture(params=["operator", "rootless"])
def either(request):
    """As `host`, for root and then for an ordinary user."""
    return request.getfixturevalue(request.param).serving("a")


@pytest.fixture(scope="session")
def gpu(operator):
    install_gpu(operator)


@pytest.fixture
def workstation(machine, tmp_path):
    return Workstation(machine, tmp_path)
