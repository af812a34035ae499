runtime: llamacpp
image: ghcr.io/ggml-org/llama.cpp:server
model: /tmp/tmp0dss_1zo/c/hostagent/tiny.gguf
gpus: []
args:
- --die
