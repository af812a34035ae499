"""What `llama-server`'s log says."""

from hostagent.runtimes.causes import Cause

_LESS_MEMORY = "Lower context, set kv_cache_dtype to q8_0, use a smaller quantisation, or lower gpu_layers."

CAUSES = (
    Cause(
        "bad-argument",
        r"error: invalid argument: |error while handling argument ",
        "Correct or remove it in args; flags change between builds.",
    ),
    Cause("gpu-out-of-memory", r"allocating [\d.]+ MiB on device \d+: cudaMalloc failed", _LESS_MEMORY),
    Cause("gpu-out-of-memory", r"unable to allocate CUDA\d+ buffer|CUDA error: out of memory", _LESS_MEMORY),
    Cause("kv-cache-too-small", r"failed to allocate buffer for kv cache", _LESS_MEMORY),
    Cause("gpu-out-of-memory", r"failed to allocate compute (pp |tg )?buffers", _LESS_MEMORY),
    Cause("model-unsupported", r"unknown model architecture", "Use a newer image that knows this model."),
    Cause(
        "attention-backend-unusable",
        r"V cache quantization requires flash_attn|quantized V cache was requested",
        "Set attention_backend to flash_attn, or kv_cache_dtype to f16.",
    ),
    Cause("model-missing", r"failed to open GGUF file", "Check the model's path, and its SELinux label."),
    Cause("model-corrupt", r"invalid magic characters", "This isn't a GGUF file. Download it again."),
    Cause("model-corrupt", r"error loading model: ", "Download the model again, or use a newer image."),
    Cause(
        "port-taken", r"couldn't bind HTTP server socket|exiting due to HTTP server error", "Free the port."
    ),
    Cause("model-unloadable", r"exiting due to model loading error", "Read the errors above this line."),
)
