"""Hundreds of real switches, to see that nothing leaks."""

import json
import os

import pytest

from tests.machine.operator import llama

pytestmark = pytest.mark.soak

SWITCHES = int(os.environ.get("HOSTAGENT_SOAK_SWITCHES", "300"))
WARM_UP = 20
MEASURES = {
    "memory_kib": r"grep -oP 'RssAnon:\s+\K\d+' /proc/$pid/status",
    "descriptors": "ls /proc/$pid/fd | wc -l",
    "threads": "ls /proc/$pid/task | wc -l",
    "containers": "podman ps -aq | wc -l",
    "units": "systemctl list-units --all --plain --no-legend 'model@*' 'libpod*' '*.mount' | wc -l",
    "mounts": "grep -cE 'containers|netns' /proc/1/mounts",
    "pid": "echo $pid",
}


def test_a_tenth_of_the_switches_fail_and_nothing_grows(host):
    def measure():
        # After its upkeep, and once Podman's service has let go of its connection.
        script = "sleep 10; pid=$(systemctl show -P MainPID hostagent)\n" + "\n".join(MEASURES.values())
        return dict(zip(MEASURES, map(int, host.run(script).stdout.split()), strict=True))

    # Most use the host's network, which halves the time under emulation.
    for name, settings in {"x": {}, "y": {}, "broken": {"args": ["--no-such-flag"]}}.items():
        host.write_profile(name, llama(name, network="host", **settings))
    marks = {}
    for number in range(1, SWITCHES + 1):
        name = (
            "broken"
            if number % 10 == 5
            else "a"
            if number % 10 == 0
            else "xy"[(number + (number % 10 > 5)) % 2]
        )
        request = f"""curl -s --unix-socket /run/hostagent.sock x/v1/switch -d '{{"profile": "{name}"}}'"""
        result = json.loads(host.run(request).stdout.splitlines()[-1])["result"]
        assert result["outcome"] == ("rolled-back" if name == "broken" else "done"), (number, result)
        if number in (WARM_UP, SWITCHES // 2, SWITCHES):
            marks[number] = measure()
            print(number, marks[number], flush=True)

    first, last = marks[WARM_UP], marks[SWITCHES]
    assert last.pop("memory_kib") < first.pop("memory_kib") * 1.1
    assert (
        all(last[key] <= first[key] + (key in ("descriptors", "threads")) for key in first)
        and last["pid"] == first["pid"]
    )
