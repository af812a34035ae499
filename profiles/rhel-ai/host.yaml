# A RHEL AI server with four L4s on PCIe: 300 GB/s each.
port: 9000
default: g8b-fp8-spec-128k
gpus:
  - {name: NVIDIA L4, memory: 21.95 GiB, count: 4}  # as CUDA sees it
