"""Builds the stand-ins for NVML and CUDA. `nvml.c` explains the lines that drive the first."""

import subprocess
from pathlib import Path

from tests.machine.cache import cached

SOURCE = Path(__file__).with_name("nvml.c")
NAME = "libnvidia-ml.so.1"


def library(source=SOURCE, name=NAME):
    def build(folder):
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-w", f"-Wl,-soname,{name}", "-o", folder / name, source], check=True
        )

    return cached(source.stem, [source], build) / name


def cuda_library():
    return library(SOURCE.with_name("cuda.c"), "libcuda.so.1")
