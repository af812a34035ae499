"""The stand-in's half of the contract, started as the test machine starts it."""

import os
import sys

import pytest

from tests.machine.vm import free_port
from tests.running import listening
from tests.servers import contract
from tests.standins import vllm


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("standin"), free_port()
    (folder / "config.json").write_text("{}")
    (folder / "tokens").write_text("70000")
    command = [sys.executable, vllm.__file__, "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    traits = {"STANDIN_GATE": folder, "STANDIN_GPU_MIB": "1", "STANDIN_KV_TOKENS": folder / "tokens"}
    url = f"http://127.0.0.1:{port}"
    with listening([*command, "--served-model-name=m"], f"{url}/health", env=os.environ | traits) as process:
        yield contract.Contract(url, process.log().splitlines())


@pytest.mark.parametrize("case", contract.CASES)
def test_the_stand_in_keeps_the_contract_that_vllm_does(server, case):
    getattr(server, case)()
