import pytest

from tests.machine.disk import disk
from tests.machine.gpu import install_gpu
from tests.machine.install import install
from tests.machine.operator import Operator, llama
from tests.machine.vm import Machine


@pytest.fixture(scope="session")
def operator():
    with Machine(disk()) as machine:
        install(machine)
        operator = Operator(machine)
        for name in "ab":
            operator.write_profile(name, llama(name))
        yield operator


@pytest.fixture
def host(operator):
    """The profile `a` is committed and serving."""
    if operator.active() != ["a"] or operator.boot_choices() != ["a"]:
        operator.hostagent("switch", "a", "--wait")
    return operator


@pytest.fixture(scope="session")
def gpu(operator):
    install_gpu(operator)
