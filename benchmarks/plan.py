"""How `hostagent plan` scales with a model's size and with the number of profiles."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.checkpoints import known_model, write_checkpoint
from tests.samples import VLLM, write

ROUNDS = 15
TENSORS = 300
# The plan alone, since the interpreter's start would hide how it scales.
TIMED = """
import pathlib, sys, time
from hostagent.cli import offline
from hostagent.runtimes import load_configuration
load_configuration(pathlib.Path(sys.argv[2]))
began = time.perf_counter()
offline.plan(pathlib.Path(sys.argv[1]), None, True)
print(time.perf_counter() - began)
"""


def configuration(folder, profiles, model_bytes):
    """Each profile has a model of its own, so that no header is read from a cache."""
    config, _ = known_model("llama-3.1-8b")
    tensors = {f"model.layers.{number}.weight": ("BF16", model_bytes // TENSORS) for number in range(TENSORS)}
    for number in range(profiles):
        model = write_checkpoint(folder / f"model{number}", config, tensors)
        write(folder, **{f"p{number}": {**VLLM, "model": model, "context": "8k"}})
    write(folder, host={"gpus": [{"memory": "141 GiB"}]})
    return folder


def measure(folder, warm_up):
    environment = {**os.environ, "XDG_RUNTIME_DIR": str(folder)}
    began = time.perf_counter()
    command = [sys.executable, "-m", "hostagent", "--user", "--config", folder, "plan", "--declared"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    whole_s = time.perf_counter() - began
    return whole_s, float(
        subprocess.run([sys.executable, "-c", TIMED, folder, warm_up], check=True, capture_output=True).stdout
    )


def main():
    cases = {
        "100 MB": (1, 10**8),
        "100 GB": (1, 10**11),
        "20 profiles": (20, 10**10),
        "200 profiles": (200, 10**10),
    }
    with tempfile.TemporaryDirectory() as root:
        folders = {name: configuration(Path(root, name), *case) for name, case in cases.items()}
        warm_up = configuration(Path(root, "warm-up"), 1, 10**8)
        rounds = [{name: measure(folder, warm_up) for name, folder in folders.items()} for _ in range(ROUNDS)]
    medians = {name: [median(it[name][part] for it in rounds) for part in (0, 1)] for name in cases}
    print(f"{f'Median of {ROUNDS}':28}{'command':>10}{'plan alone':>12}")
    for name, (whole_s, plan_s) in medians.items():
        print(f"{name:28}{whole_s * 1000:7.0f} ms{plan_s * 1000:9.1f} ms")
    for large, small in (("100 GB", "100 MB"), ("200 profiles", "20 profiles")):
        print(
            f"{f'{large} / {small}':28}",
            *(f"{a / b:10.2f}" for a, b in zip(medians[large], medians[small], strict=True)),
        )


if __name__ == "__main__":
    main()
