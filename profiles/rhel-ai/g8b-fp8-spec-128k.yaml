# The host's owner reports 58-79 tokens/s, 21.6 GB a GPU (given as 93.8%) and a 5 min cold start.
# It passes the owner's seven quality checks.
extends: g8b-spec-128k
description: Granite 4.1 8B FP8 (about 8 GB) with a 3B FP8 draft (about 3 GB)
container: model-granite-8b-fp8-spec
model: ibm-granite/granite-4.1-8b-fp8
dtype: null
draft: {model: ibm-granite/granite-4.1-3b-fp8}
cuda_graphs: true
