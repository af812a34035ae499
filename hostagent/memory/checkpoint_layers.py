"""What each layer of a Transformers checkpoint remembers, from the fields of its configuration."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hostagent.memory.shape import Layer, dimension, layer_count, not_understood

Settings = Mapping[str, Any]

WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "cohere2": 4}
# vLLM itself goes by these names.
LATENT_TYPES = {
    "axk1", "bailing_hybrid", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots3_note", "glm4_moe_lite",
    "glm5_next", "glm_moe_dsa", "kimi_k2", "kimi_linear", "mistral_large_4", "pangu_ultra_moe", "youtu",
}  # fmt: skip
NEMOTRON_LAYERS = {"M": "mamba", "*": "attention", "-": "none", "E": "none"}
LAYER_COUNT, HEADS = (
    ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    ("num_attention_heads", "n_head", "n_heads"),
)
WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
# A sparse indexer's key is FP8, with one float32 scale.
INDEX_SCALE_BYTES = 4

# A field with such a name changes the cache. If it isn't read here, the cache is unknown.
_ABOUT_THE_CACHE = re.compile(
    r"mamba|ssm|recurren|lru_|rwkv|linear_attn|lightning|compress|cross_att|kv_shar|shared_kv|kv_reuse|use_cla"
    r"|block_configs|kv_heads_per|key_value_heads_per|swa_|_swa|local_attention|attention_window|sparse_att"
    r"|attn_type|attention_types|attention_layers|num_loops|ut_steps|is_encoder_decoder|index_(head|kpool)"
)
_READ = re.compile(
    r"mamba_.*|ssm_(state_size|in_multiplier|out_multiplier|multipliers)|use_mamba_kernels|compress_r.*"
    r"|num_kv_shared_layers|index_head_dim|sparse_attention_config|linear_attn_config|attn_type_list"
    r"|swa_(num_key_value_heads|num_attention_heads|head_dim|v_head_dim|rope_theta)|add_swa_attention_sink_bias"
)


def read(model_type: str, settings: Settings, is_familiar: bool) -> tuple[Layer, ...]:
    kinds = _kinds(model_type, settings, is_familiar)
    if is_encoder(model_type, settings):
        return (Layer(),) * len(kinds)
    if unread := [
        key
        for key, value in settings.items()
        if value and _ABOUT_THE_CACHE.search(key) and not _READ.fullmatch(key)
    ]:
        raise not_understood(f"The model's {unread[0][:40]} changes its cache in a way that isn't modelled")
    if settings.get("compress_ratios"):
        return tuple(_compressed(settings, len(kinds)))
    if settings.get("kv_lora_rank") and model_type not in LATENT_TYPES:
        raise not_understood("vLLM may keep this model's latent attention unpacked, at many times the size")
    listed = settings.get("per_layer_config")
    overrides = {
        str(index).lstrip("0") or "0": own
        for index, own in (listed.items() if isinstance(listed, dict) else ())
        if isinstance(own, dict)
    }
    # The last layers of Gemma's small models read the caches of earlier ones.
    own = len(kinds) - dimension(settings, "num_kv_shared_layers", default=0, least=0)
    layers = [
        layer
        for index, kind in enumerate(kinds)
        for layer in (
            _layers({**settings, **overrides.get(str(index), {})}, kind, index) if index < own else (Layer(),)
        )
    ]
    if (
        any(key.startswith(("mamba_", "linear_attn")) for key in settings)
        and not any(layer.state_values for layer in layers)
        and not _listed_kinds(settings)
    ):
        raise not_understood("The model doesn't say which layers have attention")
    return tuple(layers)


def is_encoder(model_type: str, settings: Settings) -> bool:
    """It reads each text at once, and keeps nothing."""
    is_like_bert = "type_vocab_size" in settings or "bert" in model_type or model_type == "mpnet"
    return is_like_bert and not (settings.get("is_decoder") or "decoder" in model_type)


def draft_layers(settings: Settings) -> int:
    keys = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules")
    return min(dimension(settings, *keys, default=0, least=0), 16)


def _listed_kinds(settings: Settings) -> object:
    if isinstance(pattern := settings.get("hybrid_override_pattern"), str):
        return [NEMOTRON_LAYERS.get(letter, letter) for letter in pattern[:5000]]
    for key, kinds in (
        ("hybrid_layer_pattern", ("attention", "sliding_attention")),
        ("attn_type_list", ("lightning", "attention")),
    ):
        if isinstance(flags := settings.get(key), list):
            return [kinds[bool(flag)] for flag in flags]
    return settings.get("layer_types") or settings.get("layers_block_type")


def _kinds(model_type: str, settings: Settings, is_familiar: bool) -> list[str]:
    listed = _listed_kinds(settings)
    counted = {LAYER_COUNT[-1]: len(listed)} if isinstance(listed, list) else {}
    count = layer_count({**counted, **settings}, *LAYER_COUNT)
    if listed:
        if not isinstance(listed, list) or len(listed) not in (count, count + draft_layers(settings)):
            raise not_understood("The model's list of layers doesn't match their number")
        return [str(kind) for kind in listed[:count]]

    def every(period: int, otherwise: str, offset: int = -1) -> list[str]:
        return ["attention" if (index - offset) % period == 0 else otherwise for index in range(count)]

    def at(indices: object, otherwise: str, first: int = 0) -> list[str]:
        chosen = indices if isinstance(indices, list) else []
        return ["attention" if index + first in chosen else otherwise for index in range(count)]

    if "attn_layer_period" in settings:
        offset = dimension(settings, "attn_layer_offset", least=0)
        return every(dimension(settings, "attn_layer_period"), "mamba", offset)
    if isinstance(settings.get("attn_layer_indices"), list):
        return at(settings["attn_layer_indices"], "mamba")
    if "full_attn_idxs" in settings:
        return at(settings["full_attn_idxs"], "conv")
    if isinstance(linear := settings.get("linear_attn_config"), dict):
        return at(linear.get("full_attn_layers"), "linear_attention", first=1)
    if "linear_num_value_heads" in settings:
        return every(dimension(settings, "full_attention_interval", default=4), "linear_attention")
    if model_type == "falcon_h1":
        return ["hybrid"] * count
    if settings.get("attention_chunk_size"):
        return every(4, "chunked_attention")
    if model_type in WINDOW_PERIODS or isinstance(settings.get("sliding_window_pattern"), int):
        period = dimension(settings, "sliding_window_pattern", default=WINDOW_PERIODS.get(model_type))
        return every(period, "sliding_attention")
    # Qwen names a window that it doesn't use. In doubt the full cache is counted, which is the larger.
    is_used = settings.get("use_sliding_window", is_familiar and not model_type.startswith("qwen"))
    return ["sliding_attention" if settings.get("sliding_window") and is_used else "attention"] * count


def _layers(settings: Settings, kind: str, index: int) -> tuple[Layer, ...]:
    match kind:
        case "attention" | "full_attention" | "deepseek_sparse_attention" | "minimax_m3_sparse":
            return (replace(_attention(settings, None), index_bytes=_index_bytes(settings, index)),)
        case "sliding_attention":
            return (_attention(settings, dimension(settings, "sliding_window", "sliding_window_size")),)
        case "chunked_attention":
            return (_attention(settings, dimension(settings, "attention_chunk_size")),)
        case "hybrid" if "mamba_d_ssm" in settings:
            return _attention(settings, None), _mamba(settings)
        case "linear_attention" if "linear_num_value_heads" in settings:
            return (_delta_net(settings),)
        case "linear_attention" if isinstance(linear := settings.get("linear_attn_config"), dict):
            return (_kimi_delta(linear),)
        case "mamba" | "linear_attention":
            return (_mamba(settings),)
        case "conv":
            return (_state(dimension(settings, *WIDTH), dimension(settings, "conv_L_cache"), 0, False),)
        case "none" | "mlp" | "moe":
            return (Layer(),)
    raise not_understood(f"The model has layers of the kind {kind[:40]!r}")


def _attention(settings: Settings, window: int | None) -> Layer:
    if settings.get("kv_lora_rank"):
        size = dimension(settings, "kv_lora_rank") + dimension(settings, "qk_rope_head_dim", least=0)
        return Layer(1, size, 0, window, is_sparse="index_topk" in settings)
    heads = dimension(settings, *HEADS)
    head_keys = ["num_key_value_heads", "num_kv_heads", "multi_query_group_num", "num_attention_groups"]
    size_keys, value_keys = ["head_dim", "attention_head_dim", "kv_channels"], ["v_head_dim"]
    if window:
        head_keys.insert(0, "swa_num_key_value_heads")
        size_keys.insert(0, "swa_head_dim")
        value_keys.insert(0, "swa_v_head_dim")
    else:
        head_keys[:0] = ["num_global_key_value_heads"] if settings.get("attention_k_eq_v") else []
        size_keys.insert(0, "global_head_dim")
    size = dimension(settings, *size_keys, default=dimension(settings, *WIDTH) // heads)
    has_one_head = settings.get("multi_query") and not settings.get("new_decoder_architecture")
    kv_heads = 1 if has_one_head else dimension(settings, *head_keys, default=heads)
    return Layer(kv_heads, size, dimension(settings, *value_keys, default=size), window)


def _index_bytes(settings: Settings, index: int) -> int:
    """Sparse attention still keeps every token, and a small key beside it by which to choose."""

    def of_layer(values: object, default: object) -> object:
        return values[index] if isinstance(values, list) and index < len(values) else default

    if isinstance(sparse := settings.get("sparse_attention_config"), dict):
        is_sparse = of_layer(sparse.get("sparse_attention_freq"), True)
        return 2 * dimension(sparse, "sparse_index_dim") if is_sparse else 0
    if "index_head_dim" in settings and of_layer(settings.get("indexer_types"), "full") == "full":
        return dimension(settings, "index_head_dim") + INDEX_SCALE_BYTES
    return 0


def _compressed(settings: Settings, count: int) -> Iterator[Layer]:
    """DeepSeek V4 keeps a window, one entry for every few tokens, and float32 sums of those in progress."""
    size, window = dimension(settings, "head_dim"), dimension(settings, "sliding_window")
    entry_bytes = size + dimension(settings, "qk_rope_head_dim") + 8
    index_size, ratios = dimension(settings, "index_head_dim"), settings["compress_ratios"]
    for value in ratios[:count] if isinstance(ratios, list) else [ratios]:
        yield Layer(window=window, index_bytes=entry_bytes)
        if (ratio := dimension({"compress_ratios": value}, "compress_ratios", least=0)) > 1:
            has_index = ratio == 4
            yield Layer(index_bytes=(entry_bytes + has_index * (index_size + INDEX_SCALE_BYTES)) / ratio)
            yield Layer(window=2 * ratio, index_bytes=16 * (size + index_size) if has_index else 8 * size)


def _mamba(settings: Settings) -> Layer:
    if "mamba_num_heads" in settings:
        inner = dimension(settings, "mamba_num_heads") * dimension(settings, "mamba_head_dim")
    else:
        expanded = dimension(settings, "mamba_expand") * dimension(settings, *WIDTH)
        inner = dimension(settings, "mamba_d_ssm", default=expanded)
    state = dimension(settings, "mamba_d_state", "ssm_state_size")
    channels = inner + 2 * dimension(settings, "mamba_n_groups", "n_groups", default=0) * state
    is_float32 = settings.get("mamba_ssm_cache_dtype") == "float32"
    return _state(channels, dimension(settings, "mamba_d_conv", "conv_kernel"), inner * state, is_float32)


def _delta_net(settings: Settings) -> Layer:
    key_size = dimension(settings, "linear_key_head_dim")
    keys = dimension(settings, "linear_num_key_heads") * key_size
    values = dimension(settings, "linear_num_value_heads") * dimension(settings, "linear_value_head_dim")
    kernel, is_float32 = (
        dimension(settings, "linear_conv_kernel_dim"),
        settings.get("mamba_ssm_dtype") == "float32",
    )
    return _state(2 * keys + values, kernel, key_size * values, is_float32)


def _kimi_delta(linear: Settings) -> Layer:
    values = dimension(linear, "num_heads") * (size := dimension(linear, "head_dim"))
    return _state(3 * values, dimension(linear, "short_conv_kernel_size"), values * size, True)


def _state(channels: int, kernel: int, recurrent_values: int, is_float32: bool) -> Layer:
    return Layer(
        state_values=(kernel - 1) * channels + recurrent_values,
        convolved_values=channels,
        float32_values=recurrent_values * is_float32,
    )
