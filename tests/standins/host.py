"""systemd, Podman and servers in memory, so that the transaction can be broken at every step in a moment.

They read the real unit files. `tests/contract.py` holds them and the real parts to the same cases.
A server whose arguments have --die fails to start, one with --mute starts but gives no token, and one with
--slow loads until the test lets it finish.
"""

import fnmatch
import re
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace

from hostagent.findings import Failure, Refused
from hostagent.host import journal
from hostagent.host.server import Silent
from hostagent.host.unit_state import UnitDetails, UnitState
from hostagent.quadlet import revision_id, unit_name
from hostagent.revision import Image

STARTING, STOPPING = UnitState("activating", "start-post", "start"), UnitState("deactivating", "stop", "stop")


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


class _Job(Future):
    """Takes time: it ends only once someone waits for it, or once the test lets time pass."""

    def __init__(self, systemd, unit, text=None):
        super().__init__()
        self.systemd, self.unit, self.text = systemd, unit, text

    def result(self, timeout=None):
        while "--slow" in (self.text or "") and not self.done() and not self.systemd.may_load.wait(0.005):
            pass
        self.systemd.finish(self)
        return super().result(0)


class Systemd:
    def __init__(self, locations):
        self.folders = (locations.quadlets, locations.trial_quadlets)
        self.loaded = {}
        self.running = _Running(locations.runtime)
        self.sockets = set()
        self.retrying = {}
        self.jobs = {}
        self.together = []
        self.wants = locations.own_units / "sockets.target.wants"
        self.started_at = 1.0
        self.logs = {}
        self.broken = set()
        self.is_gateway_broken = False
        self.reloads = 0
        self.starts, self.restarts, self.cpu_used_s = Counter(), Counter(), Counter()
        self.may_load = threading.Event()
        self.on_job_done = lambda unit: None
        self._lock = threading.RLock()

    def reload(self):
        self.reloads += 1
        files = (path for folder in self.folders for path in folder.glob("*.container"))
        self.loaded = {f"{path.stem}.service": (path.resolve(), path.read_text()) for path in files}

    def reboot(self):
        for unit in [*self.jobs, *self.running, *self.retrying]:
            self._end(unit)
        for path in self.folders[1].glob("*"):
            path.unlink()
        self.reload()
        self.sockets = {link.name for link in self.wants.glob("*")}
        for unit, (_, text) in self.loaded.items():
            if "WantedBy=" in text:
                self.start(unit).result()

    def start(self, unit):
        if unit.endswith(".socket"):
            self.sockets.add(unit)
            return _finished("done")
        with self._lock:
            if unit not in self.loaded or "RefuseManualStart=yes" in (text := self.loaded[unit][1]):
                raise Failure.of("systemd-error", f"{unit} may not be started.", "")
            # It holds whichever of the two names the other.
            named_by = [
                other for other, (_, theirs) in self.loaded.items() if f"Conflicts={unit}\n" in theirs
            ]
            for rival in (*re.findall(r"Conflicts=(model.*)", text), *named_by):
                self._end(rival)
            if unit in self.jobs and not self.jobs[unit].text:
                self.finish(self.jobs[unit])
            if unit in self.running:
                return _finished("done")
            if unit not in self.jobs:
                self.jobs[unit], self.restarts[unit] = _Job(self, unit, text), 0
            return self.jobs[unit]

    def stop(self, unit):
        self.sockets.discard(unit)
        with self._lock:
            if unit not in self.running:
                self._end(unit)
                return _finished("done")
            return self.jobs.setdefault(unit, _Job(self, unit))

    def finish(self, job):
        with self._lock:
            if job.done():
                return
            del self.jobs[job.unit]
            if job.text:
                job.set_result(self._run(job.unit, job.text))
            else:
                self._end(job.unit)
                job.set_result("done")
        self.on_job_done(job.unit)

    def pass_time(self):
        for job in list(self.jobs.values()):
            if "--slow" not in (job.text or "") or self.may_load.is_set():
                self.finish(job)

    def crash(self, unit):
        """The server dies, and systemd waits before it starts it again."""
        self.retrying[unit] = self.running[unit]
        self.running.pop(unit, None)

    def restart_crashed(self):
        for unit in list(self.retrying):
            self.restarts[unit] += 1
            self._run(unit, self.loaded[unit][1])

    def _run(self, unit, text):
        self.starts[unit] += 1
        if any(mark in text for mark in ("--die", *self.broken)):
            self.logs[unit] = [f"error: invalid argument: --die ({unit})"]
            self.retrying[unit] = text
            return "failed"
        self.retrying.pop(unit, None)
        self.running.setdefault(unit, text)
        self.together.append(set(self.running))
        return "done"

    def _end(self, unit):
        if job := self.jobs.pop(unit, None):
            job.set_result("canceled" if job.text else "done")
        self.running.pop(unit, None)
        self.retrying.pop(unit, None)

    def cpu_s(self, unit):
        return self.cpu_used_s[unit]

    def set_enabled(self, unit, is_enabled):
        self.wants.mkdir(parents=True, exist_ok=True)
        (self.wants / unit).symlink_to("template") if is_enabled else (self.wants / unit).unlink()

    def reload_unit(self, unit):
        pass

    def reset_failed(self, unit):
        pass

    def states(self, pattern):
        with self._lock:
            states = dict.fromkeys(self.retrying, UnitState("activating", "auto-restart"))
            states |= dict.fromkeys([*self.running, *self.sockets], UnitState("active", "running"))
            states |= {unit: STARTING if job.text else STOPPING for unit, job in self.jobs.items()}
        return {unit: states[unit] for unit in fnmatch.filter(states, pattern)}

    def details(self, unit):
        path, _ = self.loaded.get(unit, (None, None))
        load_state = "loaded" if path or "gateway@" in unit else "not-found"
        exit_status = 1 if unit in self.retrying else None
        return UnitDetails(
            load_state, str(path or ""), self.run_of(unit), self.started_at, self.restarts[unit], exit_status
        )

    def run_of(self, unit):
        return f"{unit} {self.starts[unit]}"


class Journal:
    require_readable = journal.Journal.require_readable

    def __init__(self, systemd):
        self.systemd = systemd

    def problem(self):
        return None

    def run_log(self, invocation):
        return self.systemd.logs.get(invocation.split()[0], [])

    start_log = run_log


class Servers:
    def __init__(self, systemd, podman):
        self.systemd, self.podman = systemd, podman
        self.work = (0, 0)
        self.silent_runs = set()

    def silence(self, profile):
        """Until it is started again."""
        self.silent_runs.add(self.systemd.run_of(unit_name(profile)))

    def activity(self, revision, metrics, api_key):
        if self.work is None:
            raise Silent.of("no-answer", "/metrics timed out.", "")
        return self.work

    def pages(self, revision, paths, api_key):
        return {}

    def is_healthy(self, revision):
        text = self.systemd.running.get(unit := unit_name(revision.profile), "--mute")
        is_silent = "--mute" in text or self.systemd.run_of(unit) in self.silent_runs
        return not is_silent and revision_id(text) == revision.id

    def is_answering(self, url):
        return any(it.is_running for it in self.podman.containers())

    def gateway_answers(self, entrance):
        if self.systemd.is_gateway_broken:
            self.systemd.restarts["hostagent-gateway@main.service"] += 1
        return not self.systemd.is_gateway_broken

    def verify_at(self, entrance, revision):
        if not self.is_healthy(revision):
            raise Failure.of("request-failed", f"{entrance.url} gave no token.", "")

    def verify(self, revision, api_key):
        has_key = api_key == self.podman.secrets.get(dict(revision.secrets).get("LLAMA_API_KEY"))
        if not (self.is_healthy(revision) and has_key):
            raise Failure.of("no-answer", f"{revision.profile} gave no token.", "")


class Podman:
    def __init__(self, storage):
        self.storage = self.download_folder = storage
        self.images = {}
        self.registry = {}
        self.outputs = {}
        self.by_hand = {}
        self.secrets = {}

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
        if name not in self.secrets:
            raise Refused.of("secret-missing", f"There is no secret {name}.", "")
        return self.secrets[name]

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
