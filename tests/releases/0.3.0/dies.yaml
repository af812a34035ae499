runtime: llamacpp
image: ghcr.io/ggml-org/llama.cpp:server
model: /tmp/tmpwtarj9rp/c/hostagent/tiny.gguf
gpus: []
args:
- --die
