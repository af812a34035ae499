import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from hostagent.findings import Invalid
from hostagent.revision import Image
from hostagent.runtimes import RUNTIMES
from hostagent.runtimes.flags import Flags
from tests.machine import programs
from tests.machine.tiny import write_tiny
from tests.machine.vm import free_port
from tests.running import llama_server
from tests.samples import LLAMA, SIDECAR, VLLM, revision_of

VLLM_FLAGS = yaml.safe_load(Path(__file__).with_name("vllm_flags.yaml").read_text())
EVERY_VLLM_KEY = {
    "context": "8k", "slots": 4, "tensor_parallel": 2, "gpu_memory": "90%", "dtype": "bfloat16",
    "quantization": "fp8", "kv_cache_dtype": "fp8", "attention_backend": "flashinfer", "cuda_graphs": False,
    "tool_parser": "hermes",
}  # fmt: skip


def vllm(version, **settings):
    return revision_of({**VLLM, "image": f"docker.io/vllm/vllm-openai:v{version}", **settings})


@pytest.mark.parametrize("version", VLLM_FLAGS)
def test_vllm_is_given_only_flags_that_its_release_defines(version):
    revision = vllm(version, **EVERY_VLLM_KEY)
    defined = VLLM_FLAGS[version].split()
    given = {flag.name for flag in Flags(revision.args).all}
    assert given <= set(defined)
    assert ("--shutdown-timeout" in given) == ("--shutdown-timeout" in defined)
    by_variable = dict(revision.env).get("VLLM_ATTENTION_BACKEND")
    assert (by_variable is None) == ("--attention-backend" in defined)
    assert (by_variable or Flags(revision.args).value("--attention-backend")) == "FLASHINFER"


def test_a_draft_is_split_like_its_target_and_needs_a_release_that_has_drafts():
    revision = vllm("0.28.0", tensor_parallel=4, draft={"model": "org/small", "tokens": 5})
    assert json.loads(Flags(revision.args).value("--speculative-config")) == {
        "method": "draft_model",
        "model": "org/small",
        "num_speculative_tokens": 5,
        "draft_tensor_parallel_size": 4,
    }
    assert revision.gpus == ("0", "1", "2", "3")
    with pytest.raises(Invalid, match="can't speculate"):
        vllm("0.12.0", draft={"model": "org/small"})


def test_flags_in_args_count_and_are_not_doubled():
    revision = vllm("0.35.0", args=["-tp", "2", "--served_model_name=mine"])
    assert revision.gpus == ("0", "1")
    assert "--served-model-name" not in revision.args
    assert "--n-gpu-layers" not in revision_of({**LLAMA, "args": ["-ngl", "3"]}).args


def test_a_size_becomes_a_fraction_of_the_declared_card():
    revision = revision_of({**VLLM, "gpu_memory": "6 GiB"}, {"gpus": [{"memory": "24 GiB"}]})
    assert Flags(revision.args).value("--gpu-memory-utilization") == "0.25"


@pytest.mark.parametrize("settings", [VLLM, LLAMA])
def test_a_server_on_the_host_s_network_listens_on_loopback(settings):
    flags = Flags(revision_of({**settings, "network": "host"}, {"port": 9000}).args)
    assert (flags.value("--host"), flags.value("--port")) == ("127.0.0.1", "9000")


def test_an_old_llama_build_gets_its_own_spelling():
    settings = {"attention_backend": "flash_attn", "draft": {"model": "/m/d.gguf", "tokens": 4}}
    old = Flags(revision_of({**LLAMA, **settings, "image": f"{LLAMA['image']}-b6191"}).args)
    assert old.find("--flash-attn").value is None
    assert old.value("--draft-max") == "4"
    assert not old.find("--fit", "--log-verbosity", "--spec-type")


def test_real_llama_server_takes_every_key_and_gives_each_slot_the_context(tmp_path):
    help_text = subprocess.run([programs.llama("server"), "--help"], capture_output=True, text=True).stdout
    image = Image("localhost/llama:1", release=RUNTIMES["llamacpp"].read_release("1", help_text))
    assert image.release.features == RUNTIMES["llamacpp"].release_of_tag("latest").features

    settings = {"context": 1024, "slots": 2, "kv_cache_dtype": "q8_0", "attention_backend": "flash_attn"}
    settings |= {"draft": {"model": "/m/model.gguf", "tokens": 3}, "network": "host", "gpus": []}
    revision = revision_of({**LLAMA, **settings}, {"port": free_port()}, image=image)
    model = write_tiny(tmp_path / "tiny.gguf")
    with llama_server([model if arg.startswith("/models/") else arg for arg in revision.args]) as log:
        assert len(re.findall(r"new slot, n_ctx = 1024", log)) == 2
        assert "K (q8_0)" in log
        assert "draft-simple" in log


def test_a_sidecar_is_published_from_the_port_of_its_health_url():
    revision = revision_of({**SIDECAR, "health": "http://localhost:7997/ready?full=1"})
    assert (revision.container_port, revision.health_path, revision.gpus) == (7997, "/ready?full=1", ())
