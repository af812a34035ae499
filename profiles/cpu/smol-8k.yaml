description: SmolLM2 135M on the CPU (105 MB)
runtime: llamacpp
image: ghcr.io/ggml-org/llama.cpp:server
model: unsloth/SmolLM2-135M-Instruct-GGUF
quantization: Q4_K_M
context: 8k
slots: 1
gpus: []
