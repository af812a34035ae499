"""systemd, Podman and servers in memory, so that the transaction can be broken at every step in a moment.

They read the real unit files. `tests/contract.py` holds them and the real parts to the same cases.
A server whose arguments have --die fails to start, and one with --mute starts but gives no token.
"""

import fnmatch
import re
import shutil
import subprocess
import sys
from concurrent.futures import Future
from dataclasses import replace

from hostagent.findings import Failure, Refused
from hostagent.host.unit_state import UnitDetails, UnitState
from hostagent.quadlet import revision_id, unit_name
from hostagent.revision import Image


class _Running(dict):
    """Units by name, each with the mark that its last ExecStartPost leaves for a gateway."""

    def __init__(self, runtime):
        self.runtime = runtime

    def setdefault(self, unit, text):
        for mark in self._marks(super().setdefault(unit, text)):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def pop(self, unit, default):
        for mark in self._marks(super().pop(unit, default) or ""):
            shutil.rmtree(mark.parent)

    def clear(self):
        for unit in list(self):
            self.pop(unit, None)

    def _marks(self, text):
        return [self.runtime / path for path in re.findall(r"touch %t/(.*)", text)]


class Systemd:
    def __init__(self, locations):
        self.folders = (locations.quadlets, locations.trial_quadlets)
        self.loaded = {}
        self.running = _Running(locations.runtime)
        self.sockets = set()
        self.retrying = set()
        self.together = []
        self.wants = locations.own_units / "sockets.target.wants"
        self.started_at = 1.0
        self.logs = {}
        self.broken = set()
        self.reloads = 0

    def reload(self):
        self.reloads += 1
        files = (path for folder in self.folders for path in folder.glob("*.container"))
        self.loaded = {f"{path.stem}.service": (path, path.read_text()) for path in files}

    def reboot(self):
        self.running.clear()
        self.retrying.clear()
        for path in self.folders[1].glob("*"):
            path.unlink()
        self.reload()
        self.sockets = {link.name for link in self.wants.glob("*")}
        for unit, (_, text) in self.loaded.items():
            if "WantedBy=" in text:
                self.start(unit)

    def start(self, unit):
        if unit.endswith(".socket"):
            self.sockets.add(unit)
            return _finished("done")
        _, text = self.loaded[unit]
        if "RefuseManualStart=yes" in text:
            raise Failure.of("systemd-error", f"{unit} may not be started.", "")
        # It holds whichever of the two names the other.
        named_by = [other for other, (_, theirs) in self.loaded.items() if f"Conflicts={unit}\n" in theirs]
        for rival in (*re.findall(r"Conflicts=(.*)", text), *named_by):
            self.stop(rival)
        if unit not in self.running and any(mark in text for mark in ("--die", *self.broken)):
            self.logs[unit] = [f"error: invalid argument: --die ({unit})"]
            self.retrying.add(unit)
            return _finished("failed")
        self.retrying.discard(unit)
        self.running.setdefault(unit, text)
        self.together.append(set(self.running))
        return _finished("done")

    def stop(self, unit):
        self.running.pop(unit, None)
        self.sockets.discard(unit)
        self.retrying.discard(unit)
        return _finished("done")

    def set_enabled(self, unit, is_enabled):
        self.wants.mkdir(parents=True, exist_ok=True)
        (self.wants / unit).symlink_to("template") if is_enabled else (self.wants / unit).unlink()

    def reload_unit(self, unit):
        pass

    def reset_failed(self, unit):
        pass

    def states(self, pattern):
        states = dict.fromkeys(self.retrying, UnitState("activating", "auto-restart"))
        states |= dict.fromkeys([*self.running, *self.sockets], UnitState("active", "running"))
        return {unit: states[unit] for unit in fnmatch.filter(states, pattern)}

    def details(self, unit):
        path, _ = self.loaded.get(unit, (None, None))
        return UnitDetails(
            "loaded" if path or "gateway@" in unit else "not-found", str(path or ""), unit, self.started_at, 0
        )


class Journal:
    def __init__(self, systemd):
        self.systemd = systemd

    def run_log(self, invocation):
        return self.systemd.logs.get(invocation, [])

    start_log = run_log


class Servers:
    def __init__(self, systemd, podman):
        self.systemd, self.podman = systemd, podman
        self.work = (0, 0)

    def activity(self, revision, metrics, api_key):
        return self.work

    def pages(self, revision, paths, api_key):
        return {}

    def is_healthy(self, revision):
        text = self.systemd.running.get(unit_name(revision.profile), "--mute")
        return "--mute" not in text and revision_id(text) == revision.id

    def is_answering(self, url):
        return any(it.is_running for it in self.podman.containers())

    def verify(self, revision, api_key):
        if not self.is_healthy(revision):
            raise Failure.of("no-answer", f"{revision.profile} gave no token.", "")


class Podman:
    def __init__(self, storage):
        self.storage = storage
        self.images = {}
        self.registry = {}
        self.outputs = {}
        self.by_hand = {}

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
        return list(self.by_hand.values())

    def stop(self, container_id, timeout_s):
        self._change(container_id, is_running=False)

    def start(self, container_id):
        self._change(container_id, is_running=True)

    def rename(self, container_id, name):
        self._change(container_id, name=name)

    def _change(self, container_id, **changes):
        self.by_hand[container_id] = replace(self.by_hand[container_id], **changes)


def _finished(result):
    job = Future()
    job.set_result(result)
    return job
