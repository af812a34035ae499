"""Runs real servers at this machine's own speed, in the place of systemd and Podman.

Each unit goes through the real Quadlet generator. Its server gets exactly the arguments, variables and
mounts of the resulting `podman run`, in a bubblewrap sandbox, and the real `wait-ready` waits for it.
"""

import argparse
import json
import re
import subprocess
import tempfile
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from hostagent.host import server
from hostagent.host.unit_files import install_wait_ready
from tests.generator import command_line, generate
from tests.servers.images import BY_ID
from tests.standins import host as standins

SYSTEM = "--ro-bind /usr /usr --ro-bind /etc /etc --ro-bind /sys /sys --proc /proc --dev /dev --tmpfs /tmp"
LINKS = "--symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64"


def sandboxed(image, command, env=(), mounts=()):
    words = ["bwrap", "--unshare-pid", "--clearenv", *SYSTEM.split(), *LINKS.split()]
    for name, value in {"HOME": "/tmp", "PATH": "/usr/bin", **image.env, **dict(env)}.items():
        words += ["--setenv", name, value]
    for source, target, is_read_only in (*((folder, folder, True) for folder in image.folders), *mounts):
        words += ["--ro-bind" if is_read_only else "--bind", source, target]
    return [*words, *command]


def podman_run(text):
    """The options of the unit's `podman run`, with the `image` and its `args`."""
    with tempfile.TemporaryDirectory() as folder:
        words = command_line(generate(Path(folder), text))[2:]
    place = words.index(re.search(r"(?m)^Image=(.*)", text)[1])
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--entrypoint", type=json.loads)
    parser.add_argument("--network")
    parser.add_argument("--env", action="append", default=[])
    parser.add_argument("-v", action="append", default=[], dest="volumes")
    options, _ = parser.parse_known_args(words[:place])
    return argparse.Namespace(**vars(options), image=words[place], args=words[place + 1 :])


class Systemd(standins.Systemd):
    def __init__(self, locations):
        super().__init__(locations)
        self.state = locations.state
        self.processes, self.invocations, self.runs = {}, {}, 0

    def start(self, unit):
        if unit.endswith(".socket") or unit in self.running:
            return super().start(unit)
        text = self.loaded[unit][1]
        for rival in (unit, *re.findall(r"Conflicts=(model.*)", text)):
            self.stop(rival)
        process, job = self._launch(unit, podman_run(text)), Future()
        threading.Thread(target=self._await_ready, args=(unit, text, process, job), daemon=True).start()
        return job

    def stop(self, unit):
        if process := self.processes.pop(unit, None):
            # The server outlives its sandbox by a moment, and keeps its port until then.
            while subprocess.run(["pkill", "-KILL", "-r", "DRS", "-g", str(process.pid)]).returncode == 0:
                time.sleep(0.05)
            process.wait()
        self._end(unit)
        return super().stop(unit)

    def details(self, unit):
        return replace(super().details(unit), invocation=self.invocations.get(unit))

    def close(self):
        for unit in list(self.processes):
            self.stop(unit)

    def _launch(self, unit, run):
        assert run.network == "host", "Only Podman can publish a port."
        image, mounts = BY_ID[run.image], []
        for source, target, *options in (volume.split(":") for volume in run.volumes):
            if not source.startswith("/"):
                (source := self.state / "volumes" / source).mkdir(parents=True, exist_ok=True)
            mounts.append((source, target, "ro" in "".join(options)))
        env = [variable.split("=", 1) for variable in run.env]
        command = sandboxed(image, [*(run.entrypoint or image.entrypoint), *run.args], env, mounts)
        self.runs += 1
        self.invocations[unit] = str(log := self.state / f"run-{self.runs}.log")
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, process_group=0)
        self.processes[unit] = process
        # Until it is reaped, a process that has died still counts as alive.
        threading.Thread(target=process.wait, daemon=True).start()
        return process

    def _await_ready(self, unit, text, process, job):
        install_wait_ready(self.state)
        command = re.search(r"ExecStartPost=(.*wait-ready.*)", text)[1].split()
        is_ready = subprocess.run(command, env={"MAINPID": str(process.pid)}).returncode == 0
        (self.running if is_ready else self.retrying).setdefault(unit, text)
        job.set_result("done" if is_ready else "failed")


class Journal(standins.Journal):
    def run_log(self, invocation):
        return Path(invocation).read_text(errors="replace").splitlines()

    start_log = run_log

    def last_invocation(self, unit):
        return self.systemd.invocations.get(unit)


class Podman(standins.Podman):
    def output_of(self, image, entrypoint, args, is_untrusted=False):
        image = BY_ID[image.id]
        command = sandboxed(image, [*(entrypoint or image.entrypoint), *args])
        done = subprocess.run([command[0], "--unshare-net", *command[1:]], capture_output=True, text=True)
        return done.stdout + done.stderr


class Servers(server.Servers):
    def __init__(self, systemd, podman):
        pass
