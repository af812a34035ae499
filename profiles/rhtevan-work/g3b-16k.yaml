# The host's owner reports 37 tokens/s, 3.4 GB of GPU memory and a 15 s cold start.
# It passes the owner's seven quality checks.
description: Granite 3B, Q4_K_M (2.1 GB)
runtime: llamacpp
image: ghcr.io/ggml-org/llama.cpp:server-cuda-b9994
container: model-g3b
model: ibm-granite/granite-3b  # a family: its newest GGUF repository is found once, and pinned
quantization: Q4_K_M
context: 16k
slots: 1
gpu_memory: 3.4 GiB  # the owner's reading, for the plan; llama-server takes what it needs
network: host  # rootless port forwarding gave trouble
selinux_label: false
