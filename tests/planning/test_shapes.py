import json

import pytest

from hostagent.base.sizes import GIB, KIB, MIB
from tests.checkpoints import known_model, safetensors_header, write_checkpoint
from tests.machine.tiny import write_tiny
from tests.samples import LLAMA, VLLM, codes, write

BASE = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 1024, "num_attention_heads": 8}
BASE |= {"num_key_value_heads": 2, "vocab_size": 1000, "max_position_embeddings": 2**20}
TOKENS = 65536
# One layer of BASE: a key and a value, 2 heads of 128, 2 bytes each.
LAYER = KIB
WINDOW_TOKENS = 1024 + 2 * 2048 + 64


@pytest.fixture
def plan(cli, folder):
    write(folder, host={"gpus": [{"memory": "48 GiB", "count": 8}]})

    def run(profile, exit_code=0):
        write(folder, x=profile)
        result = cli("plan", "--json", exit_code=exit_code)
        return {
            **result["profiles"][0],
            "findings": result["findings"],
            "claims": [it["claims"] for it in result["gpus"]],
        }

    return run


@pytest.mark.parametrize(
    ("config", "settings", "kv_bytes"),
    [
        ({}, {}, 4 * LAYER * TOKENS),
        ({"num_key_value_heads": None}, {}, 16 * LAYER * TOKENS),
        ({"per_layer_config": {"03": {"head_dim": 256}}}, {}, 5 * LAYER * TOKENS),
        ({"model_type": "modernbert-decoder"}, {}, 4 * LAYER * TOKENS),
        ({"head_dim": 256}, {}, 8 * LAYER * TOKENS),
        ({}, {"tensor_parallel": 2}, 2 * LAYER * TOKENS),
        ({}, {"tensor_parallel": 8}, 2 * LAYER * TOKENS),
        ({}, {"kv_cache_dtype": "fp8"}, 2 * LAYER * TOKENS),
        ({}, {"args": ["--kv_cache_dtype=fp8_e5m2", "-tp", "2"]}, LAYER * TOKENS),
        ({"model_type": "mistral", "sliding_window": 1024}, {}, 4 * LAYER * WINDOW_TOKENS),
        ({"model_type": "qwen2", "sliding_window": 1024}, {}, 4 * LAYER * TOKENS),
        ({"model_type": "gemma2", "sliding_window": 1024}, {}, 2 * LAYER * (TOKENS + WINDOW_TOKENS)),
        (
            {"model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64},
            {"tensor_parallel": 4},
            4 * 576 * 2 * TOKENS,
        ),
        (
            {"model_type": "granitemoehybrid", "layer_types": ["mamba", "mamba", "mamba", "attention"]}
            | {"mamba_expand": 2, "mamba_d_state": 128, "mamba_d_conv": 4, "mamba_n_groups": 1},
            {},
            # The state takes 525.5 KiB, so a block has 576 tokens. Each recurrent layer keeps two.
            (114 + 3 * 2) * 576 * LAYER,
        ),
        (
            {
                "model_type": "llava",
                "num_hidden_layers": None,
                "vision_config": {},
                "text_config": {**BASE, "head_dim": 64},
            },
            {},
            2 * LAYER * TOKENS,
        ),
    ],
)
def test_the_cache_of_each_kind_of_attention(plan, folder, config, settings, kv_bytes):
    model = write_checkpoint(folder / "m", BASE | config, GIB)
    assert plan({**VLLM, "model": model, "context": TOKENS, **settings})["kv_bytes"] == kv_bytes


def test_weights_are_counted_as_they_will_be_loaded(plan, folder):
    tensors = {"w": ("F32", 2 * GIB), "lm_head.weight": ("BF16", GIB), "mtp.layers.0.w": ("BF16", GIB)}
    model = write_checkpoint(folder / "m", {**BASE, "tie_word_embeddings": True}, tensors)
    assert plan({**VLLM, "model": model})["weights_bytes"] == GIB
    assert plan({**VLLM, "model": model, "tensor_parallel": 4})["weights_bytes"] == GIB / 4
    assert plan({**VLLM, "model": model, "draft": {"method": "mtp"}})["weights_bytes"] == 2 * GIB


def test_a_draft_adds_its_weights_and_its_own_cache(plan, folder):
    model, draft = (
        write_checkpoint(folder / name, BASE, size) for name, size in (("m", 4 * GIB), ("d", GIB))
    )
    result = plan({**VLLM, "model": model, "context": TOKENS, "draft": {"model": draft}})
    assert result["parts"]["draft"]["bytes"] == GIB + 4 * LAYER * TOKENS


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"tensor_parallel": 3}, "tensor-parallel-uneven"),
        ({"context": "2m"}, "context-too-long"),
        ({"gpus": [9]}, "gpu-missing"),
        ({"gpu_memory": 1, "image": "docker.io/vllm/vllm-openai:v0.28.0"}, "does-not-fit"),
        ({"args": ["--kv-cache-memory-bytes", "1M"]}, "does-not-fit"),
    ],
)
def test_what_vllm_would_refuse_is_known_beforehand(plan, folder, settings, code):
    assert code in codes(
        plan({**VLLM, "model": write_checkpoint(folder / "m", BASE, GIB), **settings}, exit_code=3)
    )


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "novel", "kv_reuse_layers": [1]},
        {"model_type": "novel", "kv_lora_rank": 8, "qk_rope_head_dim": 8},
        {"layer_types": ["novel"] * 4},
        {"num_hidden_layers": -1},
    ],
)
def test_an_architecture_that_is_not_understood_gives_no_number(plan, folder, config):
    result = plan({**VLLM, "model": write_checkpoint(folder / "m", BASE | config, GIB)})
    assert [result[key] for key in ("fits", "kv_bytes", "max_context", "source")] == [
        None,
        None,
        None,
        "declared",
    ]
    assert codes(result) == ["shape-unknown"]


def test_next_month_s_model_with_ordinary_attention_gets_a_number_with_a_wider_range(plan, folder):
    known, novel = (
        plan(
            {
                **VLLM,
                "model": write_checkpoint(folder / name, BASE | {"model_type": name}, GIB),
                "context": TOKENS,
            }
        )
        for name in ("llama", "novel")
    )
    assert (novel["fits"], novel["kv_bytes"], codes(novel)) == (True, known["kv_bytes"], ["shape-unfamiliar"])
    assert novel["parts"]["kv"]["high_bytes"] > 1.2 * known["parts"]["kv"]["high_bytes"]


@pytest.mark.parametrize(
    ("config", "settings"),
    [({"layer_types": ["novel"] * 4}, {}), ({"hidden_size": None}, {}), ({}, {"kv_cache_dtype": "novel"})],
)
def test_weights_that_exceed_the_card_do_not_fit_whatever_else_is_unknown(plan, folder, config, settings):
    profile = {**VLLM, "model": write_checkpoint(folder / "m", BASE | config, 60 * GIB), **settings}
    assert "alone take at least 59" in plan(profile, exit_code=3)["findings"][-1]["message"]
    assert plan({**profile, "tensor_parallel": 2})["fits"] is None
    assert plan({**profile, "args": ["--cpu-offload-gb", "30"]})["fits"] is None


def test_a_configuration_and_an_index_are_enough(plan, folder):
    (folder / "config.json").write_text(json.dumps(BASE))
    assert plan({**VLLM, "model": str(folder), "context": TOKENS})["kv_bytes"] == 4 * LAYER * TOKENS
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 3 * GIB}}))
    assert plan({**VLLM, "model": str(folder)})["weights_bytes"] == 3 * GIB
    index = {"metadata": {"total_size": 3 * GIB}, "weight_map": {"lm_head.weight": "a"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(BASE | {"tie_word_embeddings": True}))
    assert plan({**VLLM, "model": str(folder)})["weights_bytes"] == 3 * GIB - 2 * 1024 * 1000


def test_models_on_the_hub_are_planned_without_their_weights(plan, folder, hub):
    config, _ = known_model("llama-3.2-1b")
    weights = safetensors_header({"w": ("BF16", 8 * MIB)}) + bytes(8 * MIB)
    gguf = write_tiny(folder / "m.gguf", layers=8, width=256).read_bytes()
    hub.repositories = {
        "org/model": {"config.json": json.dumps(config).encode(), "model.safetensors": weights},
        "org/m-GGUF": {"m-F16.gguf": gguf},
    }
    hub.commit = lambda _: "c" * 40
    assert plan(VLLM)["weights_bytes"] == 8 * MIB
    assert plan({**LLAMA, "model": "org/m:f16"})["weights_bytes"] == pytest.approx(len(gguf), rel=0.01)
    assert hub.sent_bytes < 1.1 * MIB < len(gguf) / 5

    hub.close()
    assert codes(plan({**LLAMA, "model": "org/m:f16"}, exit_code=5)) == ["hub-unreachable"]


def test_llama_layers_are_spread_over_gpus_or_left_on_the_cpu(plan, folder):
    profile = {**LLAMA, "model": str(write_tiny(folder / "m.gguf", layers=7)), "context": "4k", "slots": 2}
    # A key and a value, 1 head of 32, 2 bytes each.
    layer = 128 * 4096
    assert plan(profile)["kv_bytes"] == 7 * layer
    assert plan(profile)["parts"]["kv"]["bytes"] == 2 * 7 * layer
    assert plan({**profile, "gpu_layers": 3})["kv_bytes"] == 2 * layer
    first, second, *_ = plan({**profile, "gpus": [0, 1], "args": ["-ts", "3,1"]})["claims"]
    assert [it[0]["parts"]["kv"]["bytes"] for it in (first, second)] == [2 * 6 * layer, 2 * layer]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"GGUF\x03\0\0\0" + b"\xff" * 16, "claims"),
        (b"GGUF\x03\0\0\0" + b"\x01".ljust(8, b"\0") * 2 + b"\xff" * 8, "header of more than"),
        (b"GGUF", "ends inside its header"),
    ],
)
def test_a_damaged_model_is_named(plan, folder, content, words):
    (folder / "m.gguf").write_bytes(content)
    assert words in plan({**LLAMA, "model": "./m.gguf"}, exit_code=3)["findings"][0]["message"]
    model = write_checkpoint(folder / "m", BASE, 1)
    (folder / "m/model.safetensors").write_bytes(content)
    assert codes(plan({**VLLM, "model": model}, exit_code=3)) == ["model-corrupt"]
