"""Failures that operators published, each caught from the files alone."""

import shutil

import gguf
import pytest

from hostagent.base.sizes import GIB, MIB
from tests.checkpoints import known_model, write_checkpoint
from tests.machine.cache import CHECKOUT
from tests.machine.smollm import finish
from tests.samples import SIDECAR, VLLM, codes, write
from tests.vllm_comparison import compare_all


def model(folder, name):
    return write_checkpoint(folder / name, *known_model(name))


def shared_card(folder, digest, **extra):
    """Two models and two sidecars on one RTX PRO 6000."""
    host = {
        "gpus": [{"name": "RTX PRO 6000", "memory": "95.6 GiB"}],
        "groups": {"digest": {"port": 9001, "start": "on-demand"}, "speech": {"port": 9002}},
        "reserved": [{"name": "reranker", "gpu": 0, "memory": 0.04}],
    }
    write(folder, host=host, speech={**SIDECAR, "group": "speech", "gpu_memory": 0.03})
    write(folder, small={**VLLM, "gpu_memory": 0.2, **extra}, primary={**VLLM, "gpu_memory": 0.56, **extra})
    write(folder, digest={**VLLM, "group": "digest", "gpu_memory": digest, **extra})


@pytest.mark.parametrize("version", ["v0.28.0", "v0.35.0"])
def test_fractions_that_add_up_to_1_01_are_flagged_and_0_34_passes(cli, folder, hub, version):
    image = f"docker.io/vllm/vllm-openai:{version}"
    shared_card(folder, 0.38, image=image)
    result = cli("plan", "--json", exit_code=3)
    assert result["gpus"][0]["claimed_bytes"] / result["gpus"][0]["total_bytes"] == pytest.approx(1.01)
    (error,) = (it for it in result["findings"] if it["severity"] == "error")
    assert "would be 101% claimed" in error["message"]
    assert "In digest.yaml, set gpu_memory to 0.37 or less" in error["fix"]
    cli("plan", "small")

    shared_card(folder, 0.34, image=image)
    result = cli("plan", "--json")
    assert result["fits"] is True
    assert {it["source"] for it in result["profiles"]} == {"declared"}
    assert {it["severity"] for it in result["findings"]} == {"warning"}


@pytest.mark.parametrize(
    ("version", "fraction"), [("v0.19.1", 0.9), ("v0.28.0", 0.92), ("v0.35.0", 1), ("nightly", 1)]
)
def test_an_unset_fraction_is_the_release_s_default(cli, folder, hub, version, fraction):
    write(
        folder,
        host={"gpus": [{"memory": "100 GiB"}]},
        x={**VLLM, "image": f"docker.io/vllm/vllm-openai:{version}"},
    )
    assert cli("plan", "--json")["gpus"][0]["claimed_bytes"] == round(fraction * 100 * GIB)


def test_on_an_a2_a_4b_model_does_not_fit_128k_and_converted_weights_carry_their_doubt(cli, folder):
    write(folder, host={"gpus": [{"name": "A2", "memory": "16376 MiB"}]})
    write(folder, small={**VLLM, "model": model(folder, "qwen3-4b"), "context": "128k", "gpu_memory": 0.95})
    write(
        folder, coder={**VLLM, "model": model(folder, "qwen2.5-7b"), "context": "32k", "quantization": "fp8"}
    )
    coder, small = cli("plan", "--json", exit_code=3)["profiles"]
    assert (small["fits"], coder["fits"], coder["source"]) == (False, True, "estimated")
    weights = coder["parts"]["weights"]
    assert weights["bytes"] < 9 * GIB < 13.2e9 < weights["high_bytes"]


def test_qwen_14b_needs_24_gib_of_cache_and_gets_the_longest_context_that_fits(cli, folder):
    profile = {**VLLM, "image": "docker.io/vllm/vllm-openai:v0.8.5", "model": model(folder, "qwen2.5-14b")}
    write(folder, host={"gpus": [{"name": "L40S", "memory": "44.4 GiB"}]}, x={**profile, "context": 131072})
    (result,) = cli("plan", "--json", exit_code=3)["profiles"]
    assert result["kv_bytes"] == 24 * GIB
    # vLLM itself said 59,584. The report doesn't name its card; this one leaves about its 10.91 GiB.
    assert result["max_context"] == pytest.approx(59_584, rel=0.03)
    write(folder, x={**profile, "context": result["max_context"]})
    assert cli("plan", "--json")["fits"] is True
    write(folder, x={**profile, "context": result["max_context"] + 64})
    assert cli("plan", "--json", exit_code=5)["fits"] is None


def test_granite_8b_at_128k_needs_two_l4s_and_every_fix_offered_works(cli, folder):
    profile = {**VLLM, "model": model(folder, "granite-4.1-8b"), "context": "128k", "gpu_memory": 0.95}
    write(folder, host={"gpus": [{"name": "L4", "memory": "21.95 GiB", "count": 4}]}, x=profile)
    result = cli("plan", "--json", exit_code=3)
    (finding,) = result["findings"]
    longest_k = result["profiles"][0]["max_context"] // 1024
    assert finding["fix"] == f"In x.yaml, set context to {longest_k}k or less; or set tensor_parallel to 2."
    write(folder, x={**profile, "context": f"{longest_k}k"})
    cli("plan")

    write(folder, x={**profile, "tensor_parallel": 2})
    (result,) = cli("plan", "--json")["profiles"]
    assert (result["kv_bytes"], result["weights_bytes"]) == (10 * GIB, pytest.approx(8 * GIB, rel=0.03))
    assert result["parts"]["overhead"]["bytes"] == pytest.approx(GIB, abs=400 * MIB)


@pytest.mark.parametrize("host", ["rhel-ai", "rhtevan-work"])
def test_the_reference_profiles_fit_their_hosts(cli, folder, host):
    shutil.copytree(CHECKOUT / "profiles" / host, folder, dirs_exist_ok=True)
    names = [
        "granite-4.1-8b-fp8",
        "granite-4.1-3b-fp8",
        "granite-4.1-8b",
        "granite-4.1-3b",
        "granite-4.0-350m",
    ]
    paths = {f"ibm-granite/{name}": model(folder, name) for name in names}

    # Granite 3B as a 2.1 GB GGUF whose weights are a hole.
    writer = gguf.GGUFWriter(path := folder / "granite-3b.gguf", "granite")
    for key, value in {
        "block_count": 40,
        "embedding_length": 2560,
        "feed_forward_length": 8192,
        "vocab_size": 100352,
        "attention.head_count": 40,
        "attention.head_count_kv": 8,
    }.items():
        writer.add_uint32(f"granite.{key}", value)
    writer.add_tensor_info(
        "blk.0.all.weight", (1_050_000_000,), "float16", 2_100_000_000, gguf.GGMLQuantizationType.F16
    )
    writer.write_tensors_to_file = writer.write_ti_data_to_file
    finish(writer)
    with path.open("ab") as file:
        file.truncate(2_100_010_000)
    paths["ibm-granite/granite-3b"] = str(path)

    for profile in folder.glob("g*.yaml"):
        text = profile.read_text()
        for name, local in paths.items():
            text = text.replace(name, local)
        profile.write_text(text)
    result = cli("plan", "--json")
    assert [(it["fits"], it["source"]) for it in result["profiles"]] == [(True, "estimated")] * 2
    assert set(codes(result)) <= {"may-not-fit"}


def test_published_vllm_starts(tmp_path):
    results = compare_all(tmp_path)
    started = [it for it in results if "logged" in it.start]
    failed = [it for it in results if "failed" in it.start]
    assert (len(started), len(failed)) == (23, 5)
    assert max(abs(it.kv_error) for it in started) < 0.01
    assert [it.fits for it in failed] == [False] * 5
    assert False not in [it.fits for it in started]
