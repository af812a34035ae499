# Figures from vLLM start-up logs that their owners published on GitHub; `source` credits each.
#
# The models' dimensions were written down by a language model from what it knew of their public
# configurations. No checkpoint was downloaded: sizes are worked out from the dimensions.
# `card_from: named` means that the log gives no size, and it is that of the card that the repository names.
# Sizes are GiB a GPU.
models:
  # type, layers, width, feed-forward, heads, KV heads, head size, vocabulary
  qwen2.5-3b: {shape: [qwen2, 36, 2048, 11008, 16, 2, 128, 151936], tied: true}
  qwen2.5-7b: {shape: [qwen2, 28, 3584, 18944, 28, 4, 128, 152064]}
  qwen2.5-14b: {shape: [qwen2, 48, 5120, 13824, 40, 8, 128, 152064]}
  qwen2.5-32b: {shape: [qwen2, 64, 5120, 27648, 40, 8, 128, 152064]}
  qwen3-4b: {shape: [qwen3, 36, 2560, 9728, 32, 8, 128, 151936], tied: true}
  qwen3-14b: {shape: [qwen3, 40, 5120, 17408, 40, 8, 128, 151936]}
  qwen3-32b: {shape: [qwen3, 64, 5120, 25600, 64, 8, 128, 151936]}
  qwen3-30b-a3b: {shape: [qwen3_moe, 48, 2048, 6144, 32, 4, 128, 151936], experts: [128, 768]}
  qwen3-235b: {shape: [qwen3_moe, 94, 4096, 12288, 64, 4, 128, 151936], experts: [128, 1536]}
  llama-3.1-8b: {shape: [llama, 32, 4096, 14336, 32, 8, 128, 128256]}
  llama-3.2-1b: {shape: [llama, 16, 2048, 8192, 32, 8, 64, 128256], tied: true}
  phi-3-mini: {shape: [phi3, 32, 3072, 8192, 32, 32, 96, 32064]}
  granite-4.1-8b: {shape: [granite, 40, 4096, 12800, 32, 8, 128, 100352], tied: true}
  granite-4.1-3b: {shape: [granite, 40, 2560, 8192, 40, 8, 64, 100352], tied: true}
  granite-4.0-350m: {shape: [granite, 28, 1024, 2048, 16, 4, 64, 100352], tied: true}
starts:
  - source: https://github.com/DaisukeTakai/eval_dataset/blob/05770858c3d3/vllm_judge.log
    setup: {vllm: 0.10.0, model: qwen3-235b-fp8, card: H100, card_gib: 79.18, card_from: named}
    args: --max-model-len=32768 -tp=8 --kv-cache-dtype=fp8
    logged: {weights_gib: 27.6656, kv_gib: 35.74, kv_tokens: 1594928}
  - source: https://github.com/DaisukeTakai/eval_dataset/blob/05770858c3d3/vllm_predict.log
    setup: {vllm: 0.10.0, model: qwen3-32b, card: H100, card_gib: 79.18, card_from: named}
    args: --max-model-len=32768 -tp=8 --kv-cache-dtype=fp8
    logged: {weights_gib: 7.6871, kv_gib: 55.62, kv_tokens: 3650960}
  - source: https://github.com/DaisukeTakai/eval_dataset/blob/6c41693e008c/vllm.log
    setup: {vllm: 0.10.0, model: qwen3-32b, card: H100, card_gib: 79.18, card_from: named}
    args: --max-model-len=131072 -tp=4 --gpu-memory-utilization=0.95
    logged: {weights_gib: 15.4115, kv_gib: 52.21, kv_tokens: 855344}
  - source: https://github.com/Kelsidavis/rusteze/blob/a73b0defa272/vllm.log
    setup: {vllm: 0.13.0, model: qwen2.5-7b, card: GPU, card_gib: 15.47, card_from: log}
    args: --max-model-len=32768 --gpu-memory-utilization=0.7 --max-num-seqs=32 --max-num-batched-tokens=4096
    failed: out of memory
  - source: https://github.com/Kelsidavis/rusteze/blob/6467b8f48452/vllm.log
    setup: {vllm: 0.13.0, model: qwen2.5-14b, card: GPU, card_gib: 15.47, card_from: log}
    args: --max-model-len=24576 --max-num-seqs=8 --enforce-eager
    failed: out of memory
  - source: https://github.com/KevinHuang8/Augment_QA/blob/813b785f3791/vllm.log
    setup: {vllm: 0.17.0, model: qwen2.5-3b}
    args: --max-model-len=4096
    logged: {weights_gib: 5.79, kv_gib: 14.74, kv_tokens: 429328}
  - source: https://github.com/LzyFischer/MemSuit/blob/9fea2d5a11b8/vllm_lme.log
    setup: {vllm: 0.17.1, model: qwen2.5-3b, card: A100, card_gib: 79.25, card_from: named}
    args: --max-model-len=32768
    logged: {weights_gib: 5.79, kv_gib: 64.9, kv_tokens: 1890400}
  - source: https://github.com/LzyFischer/MemSuit/blob/9fea2d5a11b8/vllm_server.log
    setup: {vllm: 0.17.1, model: llama-3.1-8b, card: A100, card_gib: 79.25, card_from: named}
    args: --max-model-len=32768
    logged: {weights_gib: 14.99, kv_gib: 55.79, kv_tokens: 457024}
  - source: https://github.com/NnamdiOdozi/mlops-assignment/blob/0eb0115f8fa9/logs/vllm.log
    setup: {vllm: 0.22.1, model: qwen3-30b-a3b, card: H100, card_gib: 79.18, card_from: named}
    args: --max-model-len=8192 --max-num-seqs=64 --max-num-batched-tokens=8192 --quantization=fp8
    logged: {weights_gib: 29.08, kv_gib: 42.54, kv_tokens: 464656}
  - source: https://github.com/ShanghaoLi0913/memory-aware_RLHF/blob/c2b14c289a5f/vllm.log
    setup: {vllm: 0.10.2, model: qwen2.5-3b, card: GPU, card_gib: 23.65, card_from: log}
    args: --max-model-len=4096 --max-num-seqs=1
    logged: {weights_gib: 5.7916, kv_gib: 15.31, kv_tokens: 445968}
  - source: https://github.com/ShanghaoLi0913/memory-aware_RLHF/blob/6942bb45efe6/vllm.log
    setup: {vllm: 0.10.2, model: qwen2.5-3b, card: GPU, card_gib: 23.65, card_from: log}
    args: --max-model-len=4096 --max-num-seqs=1
    logged: {weights_gib: 5.7916, kv_gib: 14.88, kv_tokens: 433456}
  - source: https://github.com/abinavChandar/demo_env_l4/blob/a7412410f343/vllm.log
    setup: {vllm: 0.11.0, model: llama-3.1-8b, card: L4, card_gib: 22.05, card_from: named}
    args: --max-model-len=32000 --gpu-memory-utilization=0.92 --max-num-seqs=128
    logged: {weights_gib: 14.9889, kv_gib: 4.75, kv_tokens: 38944}
  - source: https://github.com/dawn-boy/elloraa/blob/3df1f5be0a63/vllm_server.log
    setup: {vllm: 0.11.0, model: qwen2.5-32b-fp8, card: L40S, card_gib: 44.4, card_from: named}
    args: --max-model-len=24576
    logged: {weights_gib: 32.1993, kv_gib: 6.04, kv_tokens: 24736}
  - source: https://github.com/daxdelvira/distributed_agent_gc/blob/6ff22ce44809/logs/vllm.log
    setup: {vllm: 0.7.2, model: qwen2.5-14b, card: GPU, card_gib: 39.5, card_from: log}
    args: --max-model-len=32768 -tp=2 --gpu-memory-utilization=0.9
    logged: {kv_gib: 17.24, kv_tokens: 188416}
  - source: https://github.com/daxdelvira/distributed_agent_gc/blob/680a29890ade/logs/vllm.log
    setup: {vllm: 0.7.2, model: qwen2.5-14b, card: GPU, card_gib: 79.26, card_from: log}
    args: --max-model-len=32768 --gpu-memory-utilization=0.9
    logged: {kv_gib: 39.88, kv_tokens: 217907}
  - source: https://github.com/emocat17/GraphRAG/blob/441024c55f9b/vllm.log
    setup: {vllm: 0.13.0, model: llama-3.1-8b}
    args: --max-model-len=8192 -tp=4
    logged: {weights_gib: 3.7418, kv_gib: 62.52, kv_tokens: 2048704}
  - source: https://github.com/hanzhizhz/prograph/blob/5fe050ebe4a1/vllm.log
    setup: {vllm: 0.13.0, model: qwen3-30b-a3b-int4}
    args: --max-model-len=8196 -tp=2 --gpu-memory-utilization=0.65
    logged: {weights_gib: 7.8951, kv_gib: 5.93, kv_tokens: 129504}
  - source: https://github.com/joshhickson/LogoMesh/blob/3d1e624580cd/docs/Archive/Logs/Intent-Log/Josh/20260104-Agent-Battle-Chat.json
    setup: {vllm: 0.13.0, model: qwen2.5-32b-int4}
    args: --max-model-len=4096
    logged: {weights_gib: 18.1425, kv_gib: 15.87, kv_tokens: 65008}
  - source: https://github.com/kesh-kredos/voice-agent/blob/6e0e301b8640/vllm.log
    setup: {vllm: 0.23.0, model: llama-3.2-1b}
    args: --max-model-len=4096
    logged: {weights_gib: 2.32, kv_gib: 41.01, kv_tokens: 1343840}
  - source: https://github.com/kolyangg/mlops-assignment/blob/daaf8cb3262f/logs/vllm.log
    setup: {vllm: 0.10.2, model: qwen3-30b-a3b, card: GPU, card_gib: 79.18, card_from: log}
    args: --max-model-len=6144
    logged: {weights_gib: 56.9342, kv_gib: 8.68, kv_tokens: 94784}
  - source: https://github.com/kumaxxp/duo-talk/blob/2f4201e581bc/vllm.log
    setup: {vllm: 0.13.0, model: qwen2.5-14b-int4, card: RTX A5000, card_gib: 23.56, card_from: named}
    args: --max-model-len=8192
    logged: {weights_gib: 9.3795, kv_gib: 10.39, kv_tokens: 56736}
  - source: https://github.com/ljg6861/anton_new/blob/ea8b5ea1a526/vllm_server.log
    setup: {vllm: 0.10.0, model: qwen3-30b-a3b-int4, card: RTX 3090, card_gib: 23.56, card_from: named}
    args: --max-model-len=2048 --gpu-memory-utilization=0.8
    logged: {weights_gib: 15.6116, kv_gib: 1.92, kv_tokens: 20960}
  - source: https://github.com/mobambas/Agentic-Healthcare-Maps/blob/001e790fcf17/vllm_server.log
    setup: {vllm: 0.19.1, model: qwen2.5-7b, card: GPU, card_gib: 14.56, card_from: log}
    args: --max-model-len=4096 --gpu-memory-utilization=0.85
    failed: out of memory
  - source: https://github.com/qweewqq/EnergyLLM/blob/3fffed34b699/vllm_profiler.log
    setup: {vllm: 0.11.0, model: llama-3.1-8b}
    args: --max-model-len=4096
    logged: {weights_gib: 14.9889, kv_gib: 19.24, kv_tokens: 157584}
  - source: https://github.com/sridhar1804/local-ai/blob/eb08446bfa25/logs/vllm.log
    setup: {vllm: 0.19.1, model: phi-3-mini, card: RTX 3090, card_gib: 23.56, card_from: named}
    args: --max-model-len=4096 --gpu-memory-utilization=0.85
    logged: {weights_gib: 7.12, kv_gib: 13.06, kv_tokens: 35648}
  - source: https://github.com/zyfjrx/train_sft/blob/71da7cff8ca7/vllm.log
    setup: {vllm: 0.10.0, model: qwen3-14b, card: A100, card_gib: 79.25, card_from: named}
    args: --max-model-len=32768
    logged: {weights_gib: 27.5185, kv_gib: 42.44, kv_tokens: 278144}
  - source: https://github.com/mrpid12org/imageworks/blob/6f4c54f36eda/nohup.out
    setup: {vllm: 0.10.2, model: null, card: GPU, card_gib: 15.99, card_from: log, free_gib: 13.58}
    args: --max-model-len=4096 --gpu-memory-utilization=0.85
    failed: less than desired
  - source: https://github.com/vatsasree/MedQA_Agent/blob/6a6be9c8964d/vllm.log
    setup: {vllm: 0.23.0, model: null, card: GPU, card_gib: 79.18, card_from: log, free_gib: 54.34}
    args: --max-model-len=262144 -tp=4 --max-num-seqs=256
    failed: less than desired
