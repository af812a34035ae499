"""A switch against its floor: remove one container, run the next, and poll every 10 ms."""

import json
from pathlib import Path
from statistics import median

from tests.machine.disk import disk
from tests.machine.install import install
from tests.machine.operator import Operator, llama
from tests.machine.vm import Machine

ROUNDS = 6
TARGET = 1.15


def spread(values):
    return f"{median(values):6.2f}  ({min(values):.2f} to {max(values):.2f})"


def main():
    with Machine(disk()) as machine:
        install(machine)
        operator = Operator(machine)
        for name in "ab":
            operator.write_profile(name, llama(name, "smol", context=2048))
        script = Path(__file__).with_name("switch_in_guest.py").read_bytes()
        samples = json.loads(machine.run(f"python3 - {ROUNDS} a b", stdin=script, timeout_s=3600).stdout)

    print(f"Seconds from the command to the first token: median (range) of {ROUNDS} alternating rounds")
    print(f"  floor       {spread([it['floor_s'] for it in samples])}")
    print(f"  hostagent   {spread([it['switch_s'] for it in samples])}")
    for step in samples[0]["steps"]:
        print(f"    {step:10}{spread([it['steps'][step] for it in samples])}")
    ratios = [it["switch_s"] / it["floor_s"] for it in samples]
    print(
        f"  ratio       {spread(ratios)}  target {TARGET}: {'met' if median(ratios) <= TARGET else 'MISSED'}"
    )


if __name__ == "__main__":
    main()
