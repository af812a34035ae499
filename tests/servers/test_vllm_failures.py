"""A real vLLM that can't start is rolled back, with its true cause."""

import json

import pytest

from tests.machine.smollm import checkpoint_of, smollm
from tests.servers import images
from tests.servers.failures import VLLM_FAILURES
from tests.servers.host import llama, vllm
from tests.servers.recording import record

pytestmark = pytest.mark.servers


def changed_model(folder, config):
    source = checkpoint_of()
    for file in source.glob("*.*"):
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return str(folder)


@pytest.mark.parametrize("name", VLLM_FAILURES)
def test_each_failure(host, tmp_path, name):
    settings, code, words = VLLM_FAILURES[name]
    host.use(images.LLAMA_TAG, images.llama(images.LLAMA_NEW))
    host.use(images.VLLM_TAG, images.vllm(images.VLLM_NEW))
    host.serve("good", llama(smollm()))
    settings = vllm(**settings)
    settings["model"] = changed_model(tmp_path, settings.pop("config", {}))

    result = host.switch("broken", settings)
    record(f"vllm-failure-{name}.log", host.log("broken"))
    cause = result["findings"][-1]
    print(cause)
    assert (result["outcome"], cause["code"]) == ("rolled-back", code) and words in cause["message"]
    assert "Paris" in host.say().choices[0].message.content
