"""Checkpoints of real models' dimensions, with no weights in them."""

import json
import struct
from pathlib import Path

import yaml

PUBLISHED = yaml.safe_load(Path(__file__).with_name("published_vllm_starts.yaml").read_text())
# A 4-bit weight also carries its group's scale and zero point.
WEIGHT_BYTES = {"fp8": 1, "int4": 0.5 + 2.5 / 128}
KEYS = ["model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
KEYS += ["num_key_value_heads", "head_dim", "vocab_size"]


def known_model(name):
    """Its config.json and the size of its weights. The name may end in -fp8 or -int4."""
    base, _, kind = name.rpartition("-")
    model = PUBLISHED["models"][base if kind in WEIGHT_BYTES else name]
    _, layers, width, feed_forward, heads, kv_heads, head_size, vocabulary = model["shape"]
    experts, expert_size = model.get("experts", (1, feed_forward))
    in_layers = layers * width * (2 * (heads + kv_heads) * head_size + 3 * experts * expert_size)
    in_tables = vocabulary * width * (1 if model.get("tied") else 2)
    config = dict(zip(KEYS, model["shape"], strict=True))
    config |= {"max_position_embeddings": 131072, "tie_word_embeddings": model.get("tied", False)}
    if kind in WEIGHT_BYTES:
        config["quantization_config"] = {"quant_method": kind}
    return config, round(in_layers * WEIGHT_BYTES.get(kind, 2) + in_tables * 2)


def safetensors_header(tensors):
    """`tensors` has each one's type and size in bytes."""
    entries, offset = {}, 0
    for name, (kind, size) in tensors.items():
        entries[name] = {"dtype": kind, "shape": [size // 2], "data_offsets": [offset, offset + size]}
        offset += size
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header


def write_checkpoint(folder, config, tensors):
    """The weights are a hole in the file, so that 100 GB costs no disk."""
    tensors = {"model.weight": ("BF16", tensors)} if isinstance(tensors, int) else tensors
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(safetensors_header(tensors)) + sum(size for _, size in tensors.values()))
    return str(folder)
