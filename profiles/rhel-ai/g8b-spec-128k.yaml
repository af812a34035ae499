# The host's owner reports 19-25 tokens/s and a cold start of 2-3 min.
# It passes the owner's seven quality checks.
description: Granite 4.1 8B BF16 (about 16 GB) with a 3B draft (about 6 GB)
runtime: vllm
image: docker.io/vllm/vllm-openai:nightly
container: model-granite-8b-spec
model: ibm-granite/granite-4.1-8b
dtype: bfloat16
draft: {model: ibm-granite/granite-4.1-3b, tokens: 5}
context: 128k
tensor_parallel: 4
gpu_memory: 0.94  # the owner gives this for the FP8 profile
cuda_graphs: false
tool_parser: hermes
args: [--disable-custom-all-reduce]  # the cards have no NVLink
network: host  # rootless port forwarding gave trouble
selinux_label: false
shm_size: 10 GiB
