"""What vLLM's log says."""

from hostagent.runtimes.causes import Cause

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
