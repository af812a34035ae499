"""Runs in vLLM's own Python. Usage: FOLDER CONTEXT BLOCK_TOKENS BATCH_TOKENS

For each architecture that both vLLM and Transformers know, it writes the default configuration into FOLDER,
builds the model without weights, and notes beside it what vLLM says that one request's cache takes.
"""

import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import torch
from transformers import AutoConfig
from transformers.models.auto import modeling_auto
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

FOLDER, (CONTEXT, BLOCK_TOKENS, BATCH_TOKENS) = Path(sys.argv[1]), map(int, sys.argv[2:5])
LONGEST_S = 60


def request_bytes(folder):
    config = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=CONTEXT,
        block_size=BLOCK_TOKENS,
        max_num_batched_tokens=BATCH_TOKENS,
        enable_prefix_caching=True,
    ).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        initialize_model_parallel()
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("meta"):
            initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        layers = get_kv_cache_layer_configs(config)
        config.cache_config.kv_cache_layout = "LBHNC"
        groups = planning.get_global_kv_cache_groups(config, [layers])
        size = planning._max_memory_usage_bytes_from_groups(
            get_kv_cache_config_builder(config), config, groups
        )
    return {"request_bytes": size, "batches": config.max_in_flight_tokens // BATCH_TOKENS}


def main():
    # vLLM would import itself afresh for each architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    # Each child would otherwise import what all the models share.
    importlib.import_module("vllm.model_executor.models.qwen3_next")
    for model_type, architecture in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if architecture not in ModelRegistry.get_supported_archs():
            continue
        if os.fork():
            os.wait()
            continue
        signal.alarm(LONGEST_S)
        (folder := FOLDER / model_type).mkdir(exist_ok=True)
        try:
            AutoConfig.for_model(model_type, architectures=[architecture]).save_pretrained(folder)
            (folder / "vllm.txt").write_text(json.dumps(request_bytes(folder)))
        except Exception:
            (folder / "error.txt").write_text(traceback.format_exc())
        os._exit(0)


main()
