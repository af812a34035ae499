"""Breaks the daemon at any one of its calls to the outside."""

from dataclasses import replace

from hostagent.agent.progress import Progress
from hostagent.findings import Failure
from hostagent.host import unit_files

# Each fault, and whether the power is cut with it.
STRIKES = [
    ("fails", False),
    ("hangs", False),
    ("killed before", False),
    ("killed before", True),
    ("killed after", False),
    ("killed after", True),
]
PARTS = ("store", "systemd", "podman", "journal", "servers")
CHANGES = (
    "begin",
    "update",
    "commit",
    "set_",
    "add_",
    "forget_",
    "start",
    "stop",
    "reload",
    "write",
    "remove",
    "pull",
)


class Killed(BaseException):
    pass


class Injector:
    """Counts calls, and strikes the one with the chosen number. A killed daemon makes no more."""

    def __init__(self):
        self.calls, self.step, self.is_armed, self.is_dead = [], None, False, False

    def arm(self, number=None, fault=None, while_hanging=None):
        self.calls, self.step, self.is_armed = [], "begin", True
        self._number, self._fault, self._while_hanging = number, fault, while_hanging

    def disarm(self):
        self.is_armed = self.is_dead = False

    def note(self, event):
        self.step = event.get("step", self.step)

    def wrap(self, name, function, error=None):
        def call(*arguments, **options):
            if self.is_dead:
                raise Killed
            if not self.is_armed:
                return function(*arguments, **options)
            self.calls.append((self.step, name))
            fault = self._fault if len(self.calls) - 1 == self._number else None
            if fault == "hangs":
                # Until the part's own timeout ends it.
                self.is_armed = False
                self._while_hanging()
            if fault in ("fails", "hangs"):
                raise error or Failure.of("injected", f"{name} {fault}.", "")
            result = None if fault == "killed before" else function(*arguments, **options)
            if fault:
                self.is_dead = True
                raise Killed
            return result

        return call

    def around(self, parts):
        return replace(parts, **{name: _Watched(self, name, getattr(parts, name)) for name in PARTS})

    def install(self, monkeypatch):
        for name in ("write", "remove"):
            call = self.wrap(
                f"files.{name}", getattr(unit_files.UnitFolder, name), OSError(5, "Input/output error")
            )
            monkeypatch.setattr(unit_files.UnitFolder, name, call)
        # In this thread, so that a kill ends the whole operation.
        monkeypatch.setattr(Progress, "run", lambda progress, work: (work(), progress.check())[0])
        # Neither changes an outcome here, and both would take most of the time.
        monkeypatch.setattr("os.fsync", lambda _: None)
        monkeypatch.setattr(unit_files, "check_with_generator", _accepted_by_quadlet)


class _Watched:
    def __init__(self, injector, name, part):
        self._injector, self._name, self._part = injector, name, part

    def __getattr__(self, key):
        value = getattr(self._part, key)
        return self._injector.wrap(f"{self._name}.{key}", value) if callable(value) else value


def _accepted_by_quadlet(*_):
    """`test_quadlet.py` and the switch's own tests run the real generator."""
