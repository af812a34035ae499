runtime: llamacpp
image: ghcr.io/ggml-org/llama.cpp:server
model: /tmp/tmp4vqr9elk/c/hostagent/tiny.gguf
gpus: []
env:
  A: "\xE9"
