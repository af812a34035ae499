# The host's owner reports 58-79 tokens/s, 21.6 GB a GPU (given as 93.8%) and a 5 min cold start.
# It passes the owner's seven quality checks.
description: Granite 4.1 8B FP8 (about 8 GB) with a 3B FP8 draft (about 3 GB)
runtime: vllm
image: docker.io/vllm/vllm-openai:nightly
container: model-granite-8b-fp8-spec
model: ibm-granite/granite-4.1-8b-fp8
draft: {model: ibm-granite/granite-4.1-3b-fp8, tokens: 5}
context: 128k
tensor_parallel: 4
gpu_memory: 0.94
cuda_graphs: true
tool_parser: hermes
args: [--disable-custom-all-reduce]  # the cards have no NVLink
network: host  # rootless port forwarding gave trouble
selinux_label: false
shm_size: 10 GiB
