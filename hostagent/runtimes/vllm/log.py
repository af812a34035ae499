"""What vLLM's log says."""

import re
from collections.abc import Sequence

from hostagent.runtimes.base import LogMarks
from hostagent.runtimes.causes import Cause
from hostagent.runtimes.facts import Facts, last, matches
from hostagent.sizes import GIB

MARKS = LogMarks(
    own=(
        r"\b(vLLM|vllm|EngineCore|APIServer)|\d\d:\d\d:\d\d \[?\w+\.py:\d+\]|attention backend"
        r"|Backends selected"
    ),
    begin=r"vLLM (API )?server version |█ +version \d",
    ready=r"Application startup complete|Starting vLLM (API )?server",
)

_NUMBER = r"(\d{1,9}(?:\.\d{1,9})?)"
_OLD_BACKEND_NAMES = {
    "flash attention": "flash_attn",
    "flashattention-2": "flash_attn",
    "triton": "triton_attn",
    "flexattention": "flex_attention",
}

CAUSES = (
    Cause(
        "gpu-memory-taken",
        r"Free memory on device.{0,60}is less than desired",
        "Lower gpu_memory, or stop what else uses the GPU; `hostagent plan` shows the sum.",
    ),
    Cause(
        "kv-cache-too-small",
        r"To serve at least one request.*estimated maximum model length is (?P<tokens>\d+)",
        "Set context to {tokens} or less, set kv_cache_dtype to fp8, or use more GPUs.",
    ),
    Cause(
        "kv-cache-too-small",
        r"The model's max seq len \(\d+\) is larger than .* stored in KV cache \((?P<tokens>\d+)\)",
        "Set context to {tokens} or less, set kv_cache_dtype to fp8, or use more GPUs.",
    ),
    Cause(
        "kv-cache-too-small",
        r"To serve at least one request",
        "Lower context, set kv_cache_dtype to fp8, raise gpu_memory, or use more GPUs.",
    ),
    Cause(
        "no-kv-cache",
        r"No available memory for the cache blocks",
        "The weights fill the budget: raise gpu_memory, use a quantised model, or use more GPUs.",
    ),
    Cause(
        "context-too-long",
        r"User-specified max_model_len \(\d+\) is greater than the derived .{0,60}?=(?P<tokens>\d+)",
        "Set context to {tokens} or less.",
    ),
    Cause(
        "context-too-long",
        r"User-specified max_model_len \(\d+\) is greater",
        "Lower context to what the model was trained for.",
    ),
    Cause(
        "gpu-out-of-memory",
        r"CUDA out of memory(\. Tried to allocate| occurred when warming up)",
        "Lower gpu_memory or slots to leave room for activations; if the weights don't fit, use more GPUs.",
    ),
    Cause(
        "gpu-memory-moved",
        r"Error in memory profiling\. Initial free memory",
        "Another process freed GPU memory during the start. Start again while the GPU is quiet.",
    ),
    Cause(
        "attention-backend-unusable",
        r"Selected backend .{1,80} is not valid for this configuration|Unknown attention backend: ",
        "Set attention_backend to one that suits this GPU and kv_cache_dtype, or remove it.",
    ),
    Cause(
        "model-gated",
        r"Cannot access gated repo|GatedRepoError",
        "Accept the model's terms on the hub, and give the server HF_TOKEN through secrets.",
    ),
    Cause(
        "model-missing",
        r"Invalid repository ID or local directory specified",
        "Check the model's name or path; a folder must hold config.json.",
    ),
    Cause(
        "shared-memory-too-small",
        r"Insufficient space in /dev/shm|Error while creating shared memory segment"
        r"|NCCL error.*unhandled system error",
        "Raise shm_size, for example to 10 GiB.",
    ),
    Cause(
        "bad-argument",
        r"error: (unrecognized arguments:|argument -)",
        "Correct or remove it in args; flags change between releases.",
    ),
    Cause(
        "driver-too-old",
        r"The NVIDIA driver on your system is too old|Error 804: forward compatibility",
        "Update the driver, or use an image built for an older CUDA.",
    ),
    Cause(
        "driver-mismatch",
        r"Error 803: system has unsupported display driver",
        "Reboot if the driver was updated, then write the CDI file again with `nvidia-ctk cdi generate`.",
    ),
    Cause(
        "no-gpu",
        r"Failed to infer device type",
        "The container sees no GPU: check gpus in the profile, and `nvidia-ctk cdi list`.",
    ),
)


def read(lines: Sequence[str]) -> Facts:
    backends = _backends(lines)
    graphs_bytes = _gibibytes(rf"Graph capturing finished in \d+ secs, took {_NUMBER} GiB", lines)
    is_eager = last(r"(enforce_eager'?(?:=|: )True)", lines)
    tokens = last(r"KV cache size: (\d[\d,]{0,15}) tokens", lines)
    return Facts(
        version=last(r"(?:LLM engine \(v|vLLM (?:API )?server version |█ +version )(\d[\w.+-]*)", lines),
        attention_backend=backends[0] if backends else None,
        draft_attention_backend=backends[1] if len(backends) > 1 else None,
        cuda_graphs=True if graphs_bytes is not None else False if is_eager else None,
        weights_bytes=_gibibytes(rf"(?:Model loading|Loading model weights) took {_NUMBER} Gi?B", lines),
        # With an extensible cache, the figure before the warm-up is provisional.
        kv_bytes=_gibibytes(rf"KV cache blocks \({_NUMBER} GiB\) fit within", lines)
        or _gibibytes(rf"(?:Available KV cache memory:|reserved for KV Cache is) {_NUMBER} ?GiB", lines),
        kv_tokens=int(tokens.replace(",", "")) if tokens else None,
        graphs_bytes=graphs_bytes,
    )


def _gibibytes(pattern: str, lines: Sequence[str]) -> int | None:
    """Each rank logs its own."""
    return max((round(float(found[1]) * GIB) for found in matches(pattern, lines)), default=None)


def _backends(lines: Sequence[str]) -> list[str]:
    """The model's and then the draft's."""
    if from_tables := _backends_in_tables(lines):
        return from_tables
    found = matches(
        r"Using (?:([A-Z][A-Z0-9_]+) attention backend out of"
        r"|(?:AttentionBackendEnum|_Backend)\.(\w+) backend\."
        r"|(Flash ?Attention(?:-2)?|FlashInfer|Triton|XFormers|FlexAttention|FlashMLA|Triton MLA"
        r"|FLASH_ATTN|FLASHINFER|TRITON_ATTN)"
        r" backend(?:\.| on V1| with))",
        lines,
    )
    names = (next(filter(None, it.groups())).lower() for it in found)
    return list(dict.fromkeys(_OLD_BACKEND_NAMES.get(name, name.replace(" ", "_")) for name in names))


def _backends_in_tables(lines: Sequence[str]) -> list[str]:
    """From 0.35, each model gets a table. An image encoder adds rows that aren't the language model's."""
    tables: dict[str, dict[str, int]] = {}
    layers_by_backend: dict[str, int] = {}
    for line in lines:
        if title := re.search(r"Backends selected for (.*)", line):
            layers_by_backend = tables[title[1]] = {}
        elif (row := re.search(r"\battention +\| +(\d{1,6}) \| (\w+)[^|]*\| (.*)", line)) and not re.search(
            r"vis(ion|ual)|audio|encoder", row[3]
        ):
            layers_by_backend[row[2].lower()] = layers_by_backend.get(row[2].lower(), 0) + int(row[1])
    return [max(table, key=table.__getitem__) for table in tables.values() if table]
