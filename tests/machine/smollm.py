"""SmolLM2-135M-Instruct (Hugging Face, Apache-2.0), converted to GGUF."""

import json
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download, list_repo_files

from tests.machine import programs
from tests.machine.cache import cached

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm():
    return cached("smollm", [Path(__file__)], _build) / "smol.gguf"


def checkpoint_of(repository=REPOSITORY):
    """Its folder. `snapshot_download` would list a commit's files, which a mirror may not offer."""
    names = [name for name in list_repo_files(repository) if name.endswith((".json", ".txt"))]
    for name in names:
        hf_hub_download(repository, name)
    return Path(hf_hub_download(repository, "model.safetensors")).parent


def _build(folder):
    source = checkpoint_of()
    unquantised = folder / "f16.gguf"
    _convert(source, unquantised)
    command = [programs.llama("quantize"), unquantised, folder / "smol.gguf", "Q4_K_M"]
    subprocess.run(command, check=True, capture_output=True)
    unquantised.unlink()


def _convert(source, target):
    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, source)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _bfloat16_tensors(source / "model.safetensors"):
        if name.endswith("q_proj.weight"):
            tensor = _interleave_rotary_halves(tensor, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            tensor = _interleave_rotary_halves(tensor, config["num_key_value_heads"])
        kind = np.float32 if tensor.ndim == 1 else np.float16
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.astype(kind))
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, source):
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)


def _bfloat16_tensors(path):
    data = path.read_bytes()
    (header_bytes,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + header_bytes])
    header.pop("__metadata__", None)
    body = memoryview(data)[8 + header_bytes :]
    for name, entry in header.items():
        upper_halves = np.frombuffer(body[slice(*entry["data_offsets"])], np.uint16)
        yield name, (upper_halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def _interleave_rotary_halves(weight, heads):
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
