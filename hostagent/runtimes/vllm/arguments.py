"""A profile as `vllm serve` arguments."""

import json
import math

from hostagent.config.profile import Profile
from hostagent.config.values import MAX_GPUS
from hostagent.findings import Invalid
from hostagent.runtimes.base import CACHE_FOLDER, Launch, Surroundings, listen_on, served_name
from hostagent.runtimes.flags import Flags, option
from hostagent.sizes import GIB, format_bytes

KEY_FLAGS = {
    "served_name": ("--served-model-name",),
    "context": ("--max-model-len",),
    "slots": ("--max-num-seqs",),
    "tensor_parallel": ("--tensor-parallel-size", "-tp"),
    "gpu_memory": ("--gpu-memory-utilization",),
    "dtype": ("--dtype",),
    "quantization": ("--quantization", "-q"),
    "kv_cache_dtype": ("--kv-cache-dtype",),
    "attention_backend": ("--attention-backend", "VLLM_ATTENTION_BACKEND"),
    "cuda_graphs": ("--enforce-eager", "--no-enforce-eager"),
    "draft": ("--speculative-config", "-sc"),
    "tool_parser": ("--tool-call-parser",),
}
RESERVED_FLAGS = {
    "--model": "Use the key model.",
    "--revision": "Use the key model_revision.",
    "--host": "Set listen in host.yaml.",
    "--port": "Set port in host.yaml.",
}
CACHE_VARIABLES = {
    "VLLM_CACHE_ROOT": f"{CACHE_FOLDER}/vllm",
    "TRITON_CACHE_DIR": f"{CACHE_FOLDER}/triton",
    "FLASHINFER_WORKSPACE_BASE": f"{CACHE_FOLDER}/flashinfer",
    "CUDA_CACHE_PATH": f"{CACHE_FOLDER}/cuda",
}
# Arguments that make the server itself fetch from the hub.
HUB_FLAGS = ("--tokenizer", "--lora-modules", "--speculative-config", "-sc", "--hf-config-path", "--config")
# Shorter than the unit's stop timeout, so that running requests can finish.
SHUTDOWN_TIMEOUT_S = 20


def tensor_parallel(profile: Profile) -> int:
    return profile.tensor_parallel or Flags(profile.args).integer(*KEY_FLAGS["tensor_parallel"]) or 1


def ranks(profile: Profile) -> int:
    return ranks_of(Flags(profile.args), tensor_parallel(profile))


def ranks_of(flags: Flags, tensor: int) -> int:
    pipeline = flags.integer("--pipeline-parallel-size", "-pp") or 1
    data = flags.integer("--data-parallel-size", "-dp") or 1
    return max(1, min(tensor * pipeline * data, MAX_GPUS))


def launch(profile: Profile, surroundings: Surroundings) -> Launch:
    given = Flags(profile.args)
    features = surroundings.release.features
    address, port = listen_on(profile, surroundings, private_port=8000)
    args = [surroundings.models[0], "--host", address, "--port", str(port)]
    env = {"VLLM_NO_USAGE_STATS": "1", **CACHE_VARIABLES}

    if not given.find("--served-model-name"):
        args += ["--served-model-name", served_name(profile)]
    for key in ("context", "slots", "tensor_parallel", "dtype", "quantization", "kv_cache_dtype"):
        args += option(KEY_FLAGS[key][0], getattr(profile, key))
    args += option("--gpu-memory-utilization", _fraction(profile, surroundings))
    if profile.attention_backend and "attention-backend-flag" in features:
        args += ["--attention-backend", profile.attention_backend.upper()]
    elif profile.attention_backend:
        env["VLLM_ATTENTION_BACKEND"] = profile.attention_backend.upper()
    if profile.cuda_graphs is False:
        args.append("--enforce-eager")
    args += option("--speculative-config", _speculation(profile, surroundings))
    if profile.tool_parser and not given.find("--enable-auto-tool-choice"):
        args.append("--enable-auto-tool-choice")
    args += option("--tool-call-parser", profile.tool_parser)
    if "shutdown-timeout" in features and not given.find("--shutdown-timeout"):
        args += ["--shutdown-timeout", str(SHUTDOWN_TIMEOUT_S)]
    if all(model.startswith("/") for model in surroundings.models) and not given.find(*HUB_FLAGS):
        env["HF_HUB_OFFLINE"] = "1"

    return Launch(
        [*args, *profile.args],
        port,
        # Older images start `python3 -m …api_server`, which takes no positional model.
        entrypoint=("vllm", "serve"),
        env=env,
        # Ranks talk through /dev/shm, of which a container gets 64 MiB. Only what is used costs RAM.
        shm_bytes=(10 if ranks(profile) > 1 else 2) * GIB,
        unlimited_processes=True,
        keeps_cache=True,
    )


def _fraction(profile: Profile, surroundings: Surroundings) -> float | None:
    if profile.gpu_memory is None or profile.gpu_memory.size_bytes is None:
        return profile.gpu_memory.fraction if profile.gpu_memory else None
    size, total = profile.gpu_memory.size_bytes, surroundings.gpu_total_bytes
    if total is None:
        message = "vLLM takes gpu_memory as a fraction, and the size of this profile's GPUs isn't known."
        raise Invalid.of("gpu-size-unknown", message, "List the gpus in host.yaml, or give a fraction.")
    if size > total:
        message = f"gpu_memory is {format_bytes(size)}, but the GPU has {format_bytes(total)}."
        raise Invalid.of("bad-value", message, "Lower it; it counts per GPU.")
    return max(math.floor(size / total * 10_000), 1) / 10_000


def _speculation(profile: Profile, surroundings: Surroundings) -> str | None:
    if profile.draft is None:
        return None
    if "draft-model" not in surroundings.release.features:
        message = f"vLLM {surroundings.release.version} can't speculate with a draft model."
        raise Invalid.of("release-too-old", message, "Use an image of 0.15 or later, or remove draft.")
    settings = {
        "method": "draft_model",
        "model": surroundings.models[1],
        "num_speculative_tokens": profile.draft.tokens,
        "draft_tensor_parallel_size": tensor_parallel(profile),
    }
    if profile.draft.quantization:
        settings["quantization"] = profile.draft.quantization
    return json.dumps(settings, separators=(",", ":"))
