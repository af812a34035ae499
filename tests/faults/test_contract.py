import pytest

from hostagent import locations
from tests.contract import CASES, Contract
from tests.standins import host as standins


@pytest.mark.parametrize("case", CASES)
def test_the_stand_ins_keep_the_contract(folder, case):
    where, podman = locations.of_user(), standins.Podman(folder)
    podman.images["localhost/python:test"] = "1" * 64
    Contract(where, standins.Systemd(where), podman, "localhost/python:test").run(case)
