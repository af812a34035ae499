#!/usr/bin/python3
"""Stands in for `vllm serve`. Its log lines follow vLLM 0.28's source.

It holds its share of the GPU through its process name, which the stand-in for NVML reads. STANDIN_GPU_MIB
is the card's size, STANDIN_KV_TOKENS a file with the cache's size, and STANDIN_GATE a file to wait for.
"""

import argparse
import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("command", choices=["serve"])
parser.add_argument("model")
for flag in ("--host", "--port", "--served-model-name", "--max-model-len", "--shutdown-timeout"):
    parser.add_argument(flag)
parser.add_argument("--gpu-memory-utilization", type=float, default=0.92)
options = parser.parse_args()


def log(source, message):
    print(f"(EngineCore pid=2) INFO {time.strftime('%m-%d %H:%M:%S')} [{source}] {message}", flush=True)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        name = options.served_model_name
        self.wfile.write(
            json.dumps({"model": name, "data": [{"id": name}], "usage": {"completion_tokens": 1}}).encode()
        )

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


json.loads(Path(options.model, "config.json").read_text())
log("core.py:115", f"Initializing a V1 LLM engine (v0.28.0) with config: model='{options.model}'")
log(
    "cuda.py:334",
    "Using FLASH_ATTN attention backend out of potential backends: ['FLASH_ATTN', 'FLASHINFER'].",
)
log("gpu_model_runner.py:5515", "Model loading took 3.0 GiB memory and 1.0 seconds")
while not Path(os.environ.get("STANDIN_GATE", "/")).exists():
    time.sleep(0.1)
Path("/proc/self/comm").write_text(
    f"gpu:0:{int(int(os.environ['STANDIN_GPU_MIB']) * options.gpu_memory_utilization)}"
)
tokens = int(Path(os.environ["STANDIN_KV_TOKENS"]).read_text())
log("gpu_worker.py:578", f"Available KV cache memory: {tokens * 32768 / 2**30:.2f} GiB")
log(
    "kv_cache_utils.py:1869",
    f"GPU KV cache size: {tokens:,} tokens, Maximum concurrency for 4,096 tokens per request: 1.00x",
)
print("INFO:     Application startup complete.", flush=True)
ThreadingHTTPServer((options.host, int(options.port)), Handler).serve_forever()
