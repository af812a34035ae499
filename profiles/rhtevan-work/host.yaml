# A Fedora laptop with one RTX A500: 4 GB, 128 GB/s.
port: 10000
default: g3b-16k
gpus:
  - {name: NVIDIA RTX A500 Laptop GPU, memory: 3.68 GiB}  # as CUDA sees it
