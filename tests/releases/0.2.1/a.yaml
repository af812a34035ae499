runtime: llamacpp
image: ghcr.io/ggml-org/llama.cpp:server
model: /tmp/tmpi1ba_rzg/c/hostagent/tiny.gguf
gpus: []
env:
  A: "\xE9"
