# The host's owner reports 44 tokens/s, 1.5 GB of GPU memory and a 30 s cold start.
# It fails the owner's seven quality checks.
description: Granite 4.0 350M, FP16 (0.7 GB)
runtime: vllm
image: docker.io/vllm/vllm-openai:latest
container: model-g350m
model: ibm-granite/granite-4.0-350m
dtype: float16
context: 2k
tensor_parallel: 1
gpu_memory: 0.65  # the owner gives none; without it, vLLM takes nearly the whole card
network: host  # rootless port forwarding gave trouble
selinux_label: false
