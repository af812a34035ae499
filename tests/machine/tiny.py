"""GGUF models with random weights, which a real llama-server loads at once."""

import gguf
import numpy as np

from tests.machine.smollm import finish

TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "a"]


def write_tiny(path, layers=2, width=64, heads=2, kv_heads=1):
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    add_tokenizer(writer)

    def add(name, *shape):
        values = random.normal(0, 0.02, shape)
        writer.add_tensor(f"{name}.weight", values.astype(np.float32 if len(shape) == 1 else np.float16))

    add("token_embd", len(TOKENS), width)
    add("output_norm", width)
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            add(f"blk.{layer}.{name}", width)
        for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            add(f"blk.{layer}.{name}", width, width)
        for name in ("attn_k", "attn_v"):
            add(f"blk.{layer}.{name}", width // heads * kv_heads, width)
    finish(writer)
    return path


def add_tokenizer(writer):
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256, kinds.NORMAL])
