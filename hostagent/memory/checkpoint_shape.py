"""A Transformers checkpoint's shape, from `config.json`."""

from collections.abc import Mapping
from typing import Any

from hostagent.memory import safetensors
from hostagent.memory.shape import Layer, Readable, Shape, Weights, dimension, layer_count, not_understood

Settings = Mapping[str, Any]

# A new type may hide what decides its cache in a key that is never read here, so only these are trusted.
MODEL_TYPES = {
    "llama", "mistral", "ministral", "ministral3", "mixtral", "smollm3", "phi", "phi3", "phimoe", "gpt2",
    "qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe",
    "qwen3_next", "qwen3_5", "qwen3_5_moe", "gemma", "gemma2", "gemma3", "gpt_oss", "cohere", "cohere2",
    "granite", "granitemoe", "granitemoeshared", "granitemoehybrid", "bamba", "jamba", "nemotron_h",
    "deepseek_v2", "deepseek_v3", "kimi_k2", "glm4", "glm4_moe", "glm4_moe_lite", "minimax_m2", "llama4",
    "olmo", "olmo2", "olmo3", "olmoe", "starcoder2", "internlm2", "gpt_neox", "stablelm", "seed_oss",
}  # fmt: skip
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "cohere2": 4}
# Gemma 3's multimodal checkpoints leave out what equals Transformers' defaults.
DEFAULTS: dict[str, Settings] = {
    "gemma3": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
    },
    **{name: {"tie_word_embeddings": True} for name in ("gemma", "gemma2", "cohere", "cohere2", "gpt2")},
}
LANGUAGE_MODEL_KEYS = ("text_config", "llm_config", "language_config")
NEMOTRON_LAYERS = {"M": "mamba", "*": "attention", "-": "none", "E": "none"}


def read(files: Mapping[str, Readable]) -> Shape:
    if "config.json" not in files:
        raise not_understood("The model has no config.json")
    outer = safetensors.read_json(files["config.json"])
    inner: Settings = next(
        (outer[key] for key in LANGUAGE_MODEL_KEYS if isinstance(outer.get(key), dict)), {}
    )
    model_type = str(inner.get("model_type") or outer.get("model_type")).removesuffix("_text")
    settings = {**DEFAULTS.get(model_type, {}), **outer, **inner}
    # Read first: damaged weights are worth knowing of whatever the architecture.
    checkpoint = safetensors.read(files, has_tied_output=bool(settings.get("tie_word_embeddings")))
    if model_type not in MODEL_TYPES:
        raise not_understood(f"The architecture {model_type[:40]!r} isn't one that hostagent knows")

    width = dimension(settings, "hidden_size", "n_embd")
    vocabulary = dimension(settings, "vocab_size", default=0)
    return Shape(
        architecture=model_type,
        layers=tuple(_layer(settings, kind) for kind in _layer_kinds(model_type, settings)),
        heads=dimension(settings, "num_attention_heads", "n_head"),
        width=width,
        feed_forward=dimension(settings, "intermediate_size", "n_inner", default=4 * width),
        vocabulary=vocabulary,
        trained_context=_trained_context(model_type, settings),
        weights=_weights(checkpoint, settings, table_bytes=2 * width * vocabulary) if checkpoint else None,
        is_quantized="quantization_config" in settings,
        has_encoder=any(key in outer for key in ("vision_config", "audio_config")),
        truncated_file=checkpoint.truncated_file if checkpoint else None,
    )


def _weights(checkpoint: safetensors.Checkpoint, settings: Settings, table_bytes: int) -> Weights:
    float32_bytes = checkpoint.float32_bytes
    if float32_bytes is None:
        is_float32 = "float32" in (settings.get("dtype"), settings.get("torch_dtype"))
        float32_bytes = checkpoint.total_bytes if is_float32 else 0
    output_bytes = 0 if settings.get("tie_word_embeddings") else table_bytes
    return Weights(checkpoint.total_bytes, table_bytes, output_bytes, float32_bytes=float32_bytes)


def _trained_context(model_type: str, settings: Settings) -> int | None:
    context = dimension(settings, "max_position_embeddings", "n_positions", default=0)
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")
    if isinstance(rope, dict) and model_type != "gemma3":
        kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
        if kind in ("yarn", "linear", "dynamic") and isinstance(factor, int | float) and 1 <= factor <= 4096:
            base = (
                dimension(rope, "original_max_position_embeddings", default=context)
                if kind == "yarn"
                else context
            )
            return max(context, int(base * factor)) or None
    return context or None


def _layer_kinds(model_type: str, settings: Settings) -> list[str]:
    count = layer_count(settings, "num_hidden_layers", "n_layer")
    listed = settings.get("layer_types") or settings.get("layers_block_type")
    if isinstance(pattern := settings.get("hybrid_override_pattern"), str):
        listed = [NEMOTRON_LAYERS.get(letter, letter) for letter in pattern[: count + 1]]
    if listed:
        if not isinstance(listed, list) or len(listed) != count:
            raise not_understood("The model's list of layers doesn't match their number")
        return [str(kind) for kind in listed]

    def every(period: int, otherwise: str, offset: int = -1) -> list[str]:
        return ["attention" if (index - offset) % period == 0 else otherwise for index in range(count)]

    if model_type == "jamba":
        return every(
            dimension(settings, "attn_layer_period"),
            "mamba",
            dimension(settings, "attn_layer_offset", least=0),
        )
    if model_type == "bamba" and isinstance(indices := settings.get("attn_layer_indices"), list):
        return ["attention" if index in indices else "mamba" for index in range(count)]
    if model_type in ("bamba", "granitemoehybrid", "nemotron_h"):
        raise not_understood("The model doesn't say which layers have attention")
    if model_type == "qwen3_next" or model_type.startswith("qwen3_5"):
        return every(dimension(settings, "full_attention_interval", default=4), "linear_attention")
    if model_type == "llama4" and settings.get("attention_chunk_size"):
        return every(4, "chunked_attention")
    if model_type in WINDOW_PERIODS:
        return every(
            dimension(settings, "sliding_window_pattern", default=WINDOW_PERIODS[model_type]),
            "sliding_attention",
        )
    # Qwen names a window that it doesn't use.
    has_window = settings.get("sliding_window") and settings.get(
        "use_sliding_window", not model_type.startswith("qwen")
    )
    return ["sliding_attention" if has_window else "attention"] * count


def _layer(settings: Settings, kind: str) -> Layer:
    match kind:
        case "attention" | "full_attention":
            return _attention(settings, None)
        case "sliding_attention":
            return _attention(settings, dimension(settings, "sliding_window"))
        case "chunked_attention":
            return _attention(settings, dimension(settings, "attention_chunk_size"))
        case "linear_attention" if "linear_num_value_heads" in settings:
            return _delta_net(settings)
        case "mamba" | "linear_attention":
            return _mamba(settings)
        case "none" | "mlp" | "moe":
            return Layer()
    raise not_understood(f"The model has layers of the kind {kind[:40]!r}")


def _attention(settings: Settings, window: int | None) -> Layer:
    if settings.get("kv_lora_rank"):
        return Layer(
            1, dimension(settings, "kv_lora_rank") + dimension(settings, "qk_rope_head_dim"), 0, window
        )
    heads = dimension(settings, "num_attention_heads", "n_head")
    even_share = dimension(settings, "hidden_size", "n_embd") // heads
    size = dimension(settings, "head_dim", "attention_head_dim", default=even_share)
    return Layer(dimension(settings, "num_key_value_heads", default=heads), size, size, window)


def _mamba(settings: Settings) -> Layer:
    if "mamba_num_heads" in settings:
        inner = dimension(settings, "mamba_num_heads") * dimension(settings, "mamba_head_dim")
    else:
        inner = dimension(settings, "mamba_expand") * dimension(settings, "hidden_size")
    state = dimension(settings, "mamba_d_state", "ssm_state_size")
    channels = inner + 2 * dimension(settings, "mamba_n_groups", "n_groups", default=0) * state
    return Layer(
        state_values=(dimension(settings, "mamba_d_conv", "conv_kernel") - 1) * channels + inner * state
    )


def _delta_net(settings: Settings) -> Layer:
    key_size = dimension(settings, "linear_key_head_dim")
    keys = dimension(settings, "linear_num_key_heads") * key_size
    values = dimension(settings, "linear_num_value_heads") * dimension(settings, "linear_value_head_dim")
    return Layer(
        state_values=(dimension(settings, "linear_conv_kernel_dim") - 1) * (2 * keys + values)
        + key_size * values
    )
