runtime: llamacpp
image: ghcr.io/ggml-org/llama.cpp:server
model: /tmp/tmpt7o1lyro/c/hostagent/tiny.gguf
gpus: []
env:
  A: "\xE9"
