"""GGUF models with random weights, in several architectures, which a real llama-server loads at once."""

import gguf
import numpy as np

from tests.machine.smollm import finish

TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "a"]
ARCHITECTURES = ["llama", "qwen3", "qwen3moe", "gemma2", "gemma3", "deepseek2", "granitehybrid", "mamba2"]
EXPERTS = 4


def write_tiny(path, architecture="llama", layers=2, width=64, heads=2, kv_heads=1, vocabulary=0):
    _Builder(path, architecture, layers, width, heads, kv_heads, vocabulary).build()
    return path


class _Builder:
    def __init__(self, path, architecture, layers, width, heads, kv_heads, vocabulary):
        self.padding = [f"<unused{number}>" for number in range(vocabulary - len(TOKENS))]
        self.writer = gguf.GGUFWriter(path, architecture)
        self.random = np.random.default_rng(0)
        self.architecture, self.layers, self.width = architecture, layers, width
        self.heads, self.kv_heads = heads, kv_heads
        # Qwen 3 and Gemma give a head size that isn't the width over the heads.
        self.head_size = width // heads * (2 if architecture.startswith(("qwen3", "gemma")) else 1)

    def build(self):
        self.settings()
        self.tokenizer()
        self.add("token_embd.weight", len(TOKENS) + len(self.padding), self.width)
        self.add("output_norm.weight", self.width)
        if self.architecture in ("qwen3moe", "deepseek2"):
            self.add("output.weight", len(TOKENS) + len(self.padding), self.width)
        for layer in range(self.layers):
            shapes = self.state_space() if self.is_state_space(layer) else self.attention()
            for name, shape in {"attn_norm": (self.width,), **shapes, **self.feed_forward(layer)}.items():
                has_suffix = name in ("ssm_a", "ssm_d") or name.endswith(".bias")
                self.add(f"blk.{layer}.{name}" if has_suffix else f"blk.{layer}.{name}.weight", *shape)
        finish(self.writer)

    def is_state_space(self, layer):
        return self.architecture == "mamba2" or (self.architecture == "granitehybrid" and layer % 3 != 2)

    def settings(self):
        kv_heads = [0 if self.is_state_space(layer) else self.kv_heads for layer in range(self.layers)]
        values = {
            "block_count": self.layers,
            "context_length": 32768,
            "embedding_length": self.width,
            "feed_forward_length": self.width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": kv_heads if self.architecture == "granitehybrid" else self.kv_heads,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }
        if self.head_size * self.heads != self.width:
            values |= {"attention.key_length": self.head_size, "attention.value_length": self.head_size}
        if self.architecture.startswith("gemma"):
            values["attention.sliding_window"] = 512
        if self.architecture in ("qwen3moe", "deepseek2"):
            values |= {
                "expert_count": EXPERTS,
                "expert_used_count": 2,
                "expert_feed_forward_length": self.width,
            }
        if self.architecture == "deepseek2":
            values |= {
                "attention.head_count_kv": 1,
                "attention.key_length": 96,
                "attention.value_length": 64,
                "attention.key_length_mla": 64,
                "attention.value_length_mla": 32,
                "attention.kv_lora_rank": 64,
                "attention.q_lora_rank": 64,
                "rope.dimension_count": 32,
                "leading_dense_block_count": 1,
                "expert_shared_count": 1,
                "expert_weights_scale": 1.0,
            }
        if self.is_state_space(0):
            values |= {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * self.width, "ssm.state_size": 128}
            values |= {"ssm.group_count": 1, "ssm.time_step_rank": self.width // 32}
        if self.architecture == "mamba2":
            values |= {
                "attention.head_count": self.width // 32,
                "attention.head_count_kv": 0,
                "feed_forward_length": 0,
            }
        for key, value in values.items():
            add = {int: self.writer.add_uint32, float: self.writer.add_float32, list: self.writer.add_array}
            add[type(value)](f"{self.architecture}.{key}", value)

    def attention(self):
        width, heads, size = self.width, self.heads, self.head_size
        if self.architecture == "deepseek2":
            return {
                "attn_q_a": (64, width),
                "attn_q_a_norm": (64,),
                "attn_q_b": (heads * 64, 64),
                "attn_kv_a_mqa": (96, width),
                "attn_kv_a_norm": (64,),
                "attn_output": (width, heads * 32),
                "attn_k_b": (heads, 64, 32),
                "attn_v_b": (heads, 32, 64),
            }
        shapes = {"attn_q": (heads * size, width), "attn_output": (width, heads * size)}
        shapes |= dict.fromkeys(("attn_k", "attn_v"), (self.kv_heads * size, width))
        if self.architecture in ("qwen3", "qwen3moe", "gemma3"):
            shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size,))
        if self.architecture.startswith("gemma"):
            shapes |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (width,))
        return shapes

    def state_space(self):
        inner, heads = 2 * self.width, self.width // 32
        channels = inner + 2 * 128
        return {
            "ssm_in": (inner + channels + heads, self.width),
            "ssm_out": (self.width, inner),
            "ssm_conv1d": (channels, 4),
            "ssm_conv1d.bias": (channels,),
            "ssm_dt.bias": (heads,),
            "ssm_a": (heads, 1),
            "ssm_d": (heads, 1),
            "ssm_norm": (1, inner),
        }

    def feed_forward(self, layer):
        if self.architecture == "mamba2":
            return {}
        square, names = (self.width, self.width), ("ffn_gate", "ffn_up", "ffn_down")
        shapes = {"ffn_norm": (self.width,)}
        if self.architecture == "qwen3moe" or (self.architecture == "deepseek2" and layer > 0):
            shapes |= {
                "ffn_gate_inp": (EXPERTS, self.width),
                **{f"{it}_exps": (EXPERTS, *square) for it in names},
            }
            return shapes | (
                {f"{it}_shexp": square for it in names} if self.architecture == "deepseek2" else {}
            )
        return shapes | dict.fromkeys(names, square)

    def add(self, name, *shape):
        values = self.random.normal(0, 0.02, shape)
        if name == "token_embd.weight":
            # Bytes above 127 never win, since llama-server answers 500 to half a character.
            values[TOKENS.index("<0x80>") : len(TOKENS) - 1] = values[len(TOKENS) :] = 0
        is_matrix = len(shape) > 1 and min(shape[-2:]) > 4
        self.writer.add_tensor(name, values.astype(np.float16 if is_matrix else np.float32))

    def tokenizer(self):
        kinds = gguf.TokenType
        self.writer.add_tokenizer_model("llama")
        self.writer.add_token_list(TOKENS + self.padding)
        self.writer.add_token_scores([0.0] * len(TOKENS + self.padding))
        self.writer.add_token_types(
            [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256, kinds.NORMAL]
            + [kinds.UNUSED] * len(self.padding)
        )
