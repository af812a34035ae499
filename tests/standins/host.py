"""systemd, Podman and servers in memory, so that the transaction can be broken at every step in a moment.

They read the real unit files. What they assume is tested against the real parts in `tests/system`.
A server whose arguments have --die fails to start, and one with --mute starts but gives no token.
"""

import re
import subprocess
import sys
from concurrent.futures import Future
from dataclasses import replace

from hostagent.findings import Failure, Refused
from hostagent.host.unit_state import UnitDetails, UnitState
from hostagent.quadlet import revision_id, unit_name
from hostagent.revision import Image


class Systemd:
    def __init__(self, locations):
        self.folders = (locations.quadlets, locations.trial_quadlets)
        self.loaded = {}
        self.running = {}
        self.logs = {}
        self.broken = set()
        self.reloads = 0

    def reload(self):
        self.reloads += 1
        files = (path for folder in self.folders for path in folder.glob("*.container"))
        self.loaded = {f"{path.stem}.service": (path, path.read_text()) for path in files}

    def reboot(self):
        self.running.clear()
        for path in self.folders[1].glob("*"):
            path.unlink()
        self.reload()
        for unit, (_, text) in self.loaded.items():
            if "WantedBy=" in text:
                self.start(unit)

    def start(self, unit):
        _, text = self.loaded[unit]
        if "RefuseManualStart=yes" in text:
            raise Failure.of("systemd-error", f"{unit} may not be started.", "")
        for rival in re.findall(r"Conflicts=(.*)", text):
            self.running.pop(rival, None)
        if any(mark in text for mark in ("--die", *self.broken)):
            self.logs[unit] = [f"error: invalid argument: --die ({unit})"]
            return _finished("failed")
        self.running.setdefault(unit, text)
        return _finished("done")

    def stop(self, unit):
        self.running.pop(unit, None)
        return _finished("done")

    def reset_failed(self, unit):
        pass

    def states(self, pattern):
        return {unit: UnitState("active", "running") for unit in self.running}

    def details(self, unit):
        path, _ = self.loaded.get(unit, (None, None))
        return UnitDetails("loaded" if path else "not-found", str(path or ""), unit, 1.0, 0)


class Journal:
    def __init__(self, systemd):
        self.systemd = systemd

    def run_log(self, invocation):
        return self.systemd.logs.get(invocation, [])

    start_log = run_log


class Servers:
    def __init__(self, systemd):
        self.systemd = systemd
        self.work = (0, 0)

    def activity(self, revision, metrics, api_key):
        return self.work

    def is_healthy(self, revision):
        text = self.systemd.running.get(unit_name(revision.profile), "--mute")
        return "--mute" not in text and revision_id(text) == revision.id

    def verify(self, revision, api_key):
        if not self.is_healthy(revision):
            raise Failure.of("no-answer", f"{revision.profile} gave no token.", "")


class Podman:
    def __init__(self, storage):
        self.storage = storage
        self.images = {}
        self.registry = {}
        self.outputs = {}

    def find(self, reference):
        image_id = reference if reference in self.images.values() else self.images.get(reference)
        return image_id and Image(reference, image_id)

    def pull(self, reference, report):
        if reference not in self.registry:
            raise Refused.of("image-missing", f"Can't pull {reference}.", "")
        report(10, 10)
        self.images[reference] = self.registry[reference]
        return replace(Image(reference), id=self.images[reference])

    def keep(self, image):
        is_new = image.id not in self.images
        self.images[image.id] = image.id
        return image.id if is_new else None

    def untag(self, image_id, name):
        del self.images[name]

    def point_tag_at(self, image):
        self.images[image.reference] = image.id

    def secret(self, name):
        raise Refused.of("secret-missing", f"There is no secret {name}.", "")

    def size_bytes(self, image):
        return 10

    def remove(self, image_id, reference):
        self.images = {name: it for name, it in self.images.items() if it != image_id}

    def output_of(self, image, entrypoint, args, is_untrusted=False):
        if is_untrusted:
            # Only ever the stand-in server's own, fixed answers.
            result = subprocess.run([sys.executable, *args], capture_output=True, text=True)
            return result.stdout + result.stderr
        return self.outputs.get(image.id, "")

    def containers(self):
        return []


def _finished(result):
    job = Future()
    job.set_result(result)
    return job
