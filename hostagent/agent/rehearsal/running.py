"""Runs a rehearsal, and clears it away."""

import contextlib
import shutil
import threading
from collections.abc import Iterator
from dataclasses import replace

from hostagent.agent import results
from hostagent.agent.gateway_control.sockets import GatewayUnits
from hostagent.agent.parts import Parts
from hostagent.agent.progress import Progress, as_failure
from hostagent.agent.rehearsal import cast, image
from hostagent.agent.rehearsal.server import GpuUnusableError, ModelUnreadableError
from hostagent.agent.switch.lock import HostLock
from hostagent.agent.switch.operations import Operations, Request, SwitchRequest
from hostagent.bench.endpoint import Endpoint
from hostagent.exits import Exit
from hostagent.findings import Failure, Finding, Refused
from hostagent.gateway.door import Door
from hostagent.host.unit_files import UnitFolder, install_wait_ready
from hostagent.host.unit_state import stop_unit
from hostagent.locations import REHEARSAL_GROUP, REHEARSAL_PROFILES, Locations
from hostagent.quadlet import unit_name
from hostagent.state.store import Store

_ONE_AT_A_TIME = threading.Lock()
_OWN_ERRORS = {
    ModelUnreadableError.__name__: ("model-unreadable", "Check the file's mode, its label and its mount."),
    GpuUnusableError.__name__: ("gpu-unusable", "Try `nvidia-smi`, and write the CDI file again."),
}


def rehearse(parts: Parts, _request: Request, actor: str, progress: Progress) -> results.Rehearsed:
    if not _ONE_AT_A_TIME.acquire(blocking=False):
        raise Refused.of("busy", "Another `doctor --try` is running.", "Run the command again in a minute.")
    rehearsal = _Rehearsal(parts, actor, progress)
    try:
        with contextlib.suppress(Failure):
            rehearsal.run()
        with contextlib.suppress(Failure), rehearsal.stage("Clearing it all away", may_cancel=False):
            _clear_away(parts)
    finally:
        _ONE_AT_A_TIME.release()
    return {
        "stages": rehearsal.stages,
        "findings": results.listed(rehearsal.findings),
        "exit_code": Exit.DONE if all(stage["passed"] for stage in rehearsal.stages) else Exit.FAILED,
    }


def clear_leftovers(parts: Parts) -> None:
    """Of a rehearsal whose daemon died."""
    if _locations(parts).config.exists() and _ONE_AT_A_TIME.acquire(blocking=False):
        try:
            _clear_away(parts)
        finally:
            _ONE_AT_A_TIME.release()


class _Rehearsal:
    def __init__(self, parts: Parts, actor: str, progress: Progress) -> None:
        self._host_parts, self._actor, self._progress = parts, actor, progress
        self.stages: list[results.Stage] = []
        self.findings: list[Finding] = []

    def run(self) -> None:
        parts, locations, (first, second) = self._host_parts, _locations(self._host_parts), REHEARSAL_PROFILES
        with self.stage("Making a throwaway image"):
            _clear_away(parts)
            install_wait_ready(locations.state)
            chosen = cast.write(parts, locations.config)
            image.pack(archive := locations.config / "root.tar")
            parts.podman.import_root(archive, cast.IMAGE)
        with contextlib.closing(Store(locations.config / "state.db")) as store:
            units = parts.units.elsewhere(locations, store)
            operations = Operations(replace(parts, locations=locations, store=store, units=units), HostLock())
            gpus = f"opens GPU {', '.join(chosen.gpus)}" if chosen.gpus else "has no GPU"
            with self.stage(f"Starting a unit behind a gateway. It reads {chosen.model_file} and {gpus}"):
                self._require(first, operations.switch(SwitchRequest(first, force=True), *self._caller()))
            with self.stage("Switching to a second unit"):
                self._require(second, operations.switch(SwitchRequest(second, force=True), *self._caller()))
            with self.stage("Rolling back"):
                request = Request(group=REHEARSAL_GROUP, force=True)
                self._require(first, operations.rollback(request, *self._caller()))

    @contextlib.contextmanager
    def stage(self, text: str, may_cancel: bool = True) -> Iterator[None]:
        self._progress.step("try", text)
        self.stages.append(stage := results.Stage(name=text, passed=False))
        try:
            if may_cancel:
                self._progress.check()
            yield
        except Exception as error:
            self.findings += as_failure(error).findings
            raise Failure from error
        stage["passed"] = True

    def _caller(self) -> tuple[str, Progress]:
        """The transaction's own steps would drown the rehearsal's."""
        return self._actor, Progress()

    def _require(self, profile: str, result: results.Switched | results.Preview) -> None:
        if result["exit_code"] != Exit.DONE:
            found = [Finding(**finding) for finding in result["findings"]]
            raise Failure(*_causes(found))
        # As a client would ask, with nothing of the daemon's.
        answer = Endpoint(str(result.get("url")), checks_tls=False).fetch("/health").decode(errors="replace")
        if answer != profile:
            message = f"{answer[:80]} answers in the place of {profile}."
            raise Failure.of("try-failed", message, "Please report it, with `hostagent doctor --report`.")


def _causes(findings: list[Finding]) -> Iterator[Finding]:
    """The unit is about to go, so no fix may point to its log."""
    causes = [
        finding for finding in findings if finding.severity == "error" or finding.code == "journal-unreadable"
    ]
    for finding in [cause for cause in causes if cause.code != "start-failed"] or causes:
        own = next((advice for name, advice in _OWN_ERRORS.items() if name in finding.message), None)
        code, fix = own or (finding.code, finding.fix)
        if "hostagent logs" in fix or "status hostagent-gateway" in fix:
            fix = f"See: journalctl --since=-5m | grep {REHEARSAL_GROUP}"
        yield replace(finding, code=code, fix=fix, profile=None)


def _locations(parts: Parts) -> Locations:
    return parts.locations._replace(config=parts.locations.state / "rehearsal", is_rehearsal=True)


def _clear_away(parts: Parts) -> None:
    """Its folder goes last, since that tells the next daemon that something is left."""
    locations, systemd = _locations(parts), parts.systemd
    if not locations.config.exists():
        return
    gateway, door = GatewayUnits(locations, systemd, REHEARSAL_GROUP), Door(locations, REHEARSAL_GROUP)
    for unit in parts.systemd.states(unit_name(f"{REHEARSAL_GROUP}-*")):
        stop_unit(systemd, unit)
    for folder in (locations.quadlets, locations.trial_quadlets):
        for profile in REHEARSAL_PROFILES:
            UnitFolder(folder).remove(profile)
    gateway.remove()
    for unit in (*map(unit_name, REHEARSAL_PROFILES), gateway.service, gateway.socket):
        systemd.reset_failed(unit)
    for file in (door.table_file, door.hold_file, door.busy_file):
        file.unlink(missing_ok=True)
    if made := parts.podman.find(cast.IMAGE):
        parts.podman.remove(str(made.id), cast.IMAGE)
    shutil.rmtree(locations.config)
