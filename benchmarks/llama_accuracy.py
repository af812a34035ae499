"""The plan's figures against real llama-server and llama-fit-params.

Offloading is checked on Mesa's software Vulkan device, which llama.cpp places buffers on as on any GPU.
"""

import os
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from hostagent.base.sizes import MIB
from hostagent.runtimes.flags import Flags
from tests.llama_comparison import SETTINGS, SIZE, compare
from tests.machine import programs
from tests.machine.smollm import smollm
from tests.machine.tiny import ARCHITECTURES, write_tiny

OFFLOADS = [
    {"gpus": [0], "context": 4096, "slots": 1},
    {"gpus": [0], "context": 4096, "slots": 1, "gpu_layers": 4},
    {"gpus": [0], "context": 4096, "slots": 1, "args": ["--n-cpu-moe", "3"]},
]
SIZING_FLAGS = ("--model", "--ctx-size", "--parallel", "--cache-type-k", "--cache-type-v", "--n-gpu-layers")


def fit_params_mib(arguments):
    """Its weights and cache, which it prints in whole MiB."""
    flags = Flags([str(it) for it in arguments])
    given = [word for name in SIZING_FLAGS if flags.find(name) for word in (name, flags.value(name))]
    output = subprocess.run(
        [programs.llama("fit-params"), *given, "--fit-print", "on"], capture_output=True, text=True
    )
    return tuple(map(int, re.search(r"^Host (\d+) (\d+)", output.stdout, re.MULTILINE).groups()))


def main():
    with tempfile.TemporaryDirectory() as folder:
        models = {name: write_tiny(Path(folder, f"{name}.gguf"), name, **SIZE) for name in ARCHITECTURES}
        models["SmolLM2 Q4_K_M"] = smollm()
        print(
            f"{'Worst error':16}{'runs':>5}{'KV':>9}{'weights':>9}{'compute':>9}   MiB of weights, "
            "KV: ours / llama-fit-params"
        )
        for name, model in models.items():
            errors = defaultdict(list)
            for settings in (*SETTINGS, *OFFLOADS):
                os.environ["GGML_VK_VISIBLE_DEVICES"] = "0" if settings in OFFLOADS else ""
                result = compare(model, settings)
                assert settings not in OFFLOADS or result.reported.offloaded_layers, (
                    "install mesa-vulkan-drivers"
                )
                errors["kv"].append(result.need.kv.bytes / result.reported.kv_bytes - 1)
                errors["weights"].append(result.need.weights.bytes / result.reported.weights_bytes - 1)
                if settings not in OFFLOADS:
                    errors["compute"].append(result.need.overhead.bytes / result.reported.compute_bytes - 1)
                if settings is SETTINGS[0]:
                    ours = f"{result.need.weights.bytes / MIB:.1f}, {result.need.kv.bytes / MIB:.1f}"
                    theirs = fit_params_mib(result.arguments)
            worst = "".join(f"{max(values, key=abs):+9.1%}" for values in errors.values())
            print(f"{name:16}{len(errors['kv']):5}{worst}   {ours} / {theirs[0]}, {theirs[1]}")


if __name__ == "__main__":
    main()
