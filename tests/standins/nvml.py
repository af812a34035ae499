"""Builds the stand-in for NVML. `nvml.c` explains the lines that drive it."""

import subprocess
from pathlib import Path

from tests.machine.cache import cached

SOURCE = Path(__file__).with_name("nvml.c")
NAME = "libnvidia-ml.so.1"


def library():
    def build(folder):
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-w", f"-Wl,-soname,{NAME}", "-o", folder / NAME, SOURCE], check=True
        )

    return cached("nvml", [SOURCE], build) / NAME
