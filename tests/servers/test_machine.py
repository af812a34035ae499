"""The main job with nothing replaced: the RPM, systemd, Podman, llama-server and a vLLM container."""

import json
import time

import pytest

from tests.machine.install import install
from tests.machine.operator import Operator, llama
from tests.machine.vm import Machine
from tests.samples import codes
from tests.servers import images, machine_disk
from tests.servers.host import vllm

pytestmark = pytest.mark.servers
PROFILE = vllm(image=machine_disk.IMAGE, model=machine_disk.MODEL, slots=1, start_timeout="1h")
# The default, a private network with a published port, needs Podman and so runs only here.
del PROFILE["network"]


@pytest.fixture(scope="module")
def host():
    with Machine(machine_disk.disk(images.VLLM_OLD), memory="6G") as machine:
        install(machine)
        operator = Operator(machine)
        operator.write_profile("smol-gguf", llama("smol-gguf", model="smol"))
        yield operator.serving("smol-gguf")


def switch(host, name, settings):
    host.write_profile(name, settings)
    began = time.monotonic()
    result = json.loads(host.run(f"hostagent switch {name} --json", check=False, timeout_s=3600).stdout)
    print(f"{time.monotonic() - began:.0f} s: {result}")
    return result


def test_a_vllm_that_cannot_start_is_rolled_back_with_its_true_cause(host):
    result = switch(host, "broken", {**PROFILE, "tool_parser": "absent"})
    assert (result["outcome"], codes(result)) == ("rolled-back", ["start-failed", "bad-argument"])
    assert "invalid tool call parser: absent" in result["findings"][1]["message"]
    assert (host.active(), host.answering()) == (["smol-gguf"], "smol-gguf")


def test_a_switch_from_llama_server_to_vllm_ends_with_an_answer(host):
    result = switch(host, "smol", PROFILE)
    assert result["outcome"] == "done", host.run("hostagent logs smol", check=False).stdout
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = host.http("/v1/chat/completions", {"messages": messages, "max_tokens": 8, "temperature": 0})
    print(answer)
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert (host.active(), host.boot_choices()) == (["smol"], ["smol"])
    diagnosis = host.hostagent("diagnose")
    assert (diagnosis["version"], diagnosis["attention_backend"]) == (images.VLLM_OLD, "cpu_attn")

    # Its own shutdown must end before systemd's patience does.
    host.hostagent("rollback")
    assert (host.answering(), host.unit_property("smol", "Result")) == ("smol-gguf", "success")
