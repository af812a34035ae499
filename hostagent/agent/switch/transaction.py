"""The one transaction. A rollback is a switch to an older revision, and a stop is a switch to nothing.

Each step is recorded before it begins, so that a daemon that dies can be followed by one that
finishes the switch or undoes it.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import structlog

from hostagent.agent.gateway_control.hold import Hold
from hostagent.agent.parts import Parts
from hostagent.agent.progress import Cancelled, Progress, as_failure
from hostagent.agent.switch import preflight, takeover
from hostagent.agent.switch.handover import Handover, is_off_its_gpus, starting_neighbours
from hostagent.agent.units import STOP_DEADLINE_S
from hostagent.findings import Failure, Finding
from hostagent.host import page_cache
from hostagent.host.unit_state import UnitState, ended
from hostagent.quadlet import unit_name
from hostagent.revision import Revision
from hostagent.runtimes import RUNTIMES
from hostagent.runtimes.diagnosis import diagnose, on_cpu
from hostagent.state.records import Outcome, Switch

# Until one of these steps has been recorded, what ran before is untouched.
DISRUPTIVE_STEPS = ("stop", "release", "start", "verify", "trial", "commit", "undo")
TURN_POLL_S = 0.5

Resolve = Callable[[], Revision | None]
Trial = Callable[[Revision], list[Finding]]
"""Runs while the target serves, before any commit. It raises to have the switch undone."""

log = structlog.get_logger()


class StartAgain(Exception):
    """A trial's request to judge a fresh start of the target instead of this one."""


class Transaction:
    def __init__(self, parts: Parts, record: Switch, progress: Progress, hold: Hold) -> None:
        self._parts, self._record, self._progress, self._hold = parts, record, progress, hold
        self._target = parts.store.find_revision(record.revision)
        self._previous = parts.store.find_revision(record.previous_revision)
        self._invocation: str | None = None
        self._handover = Handover(parts)
        self._is_recovering = record.step != "resolve"

    def run(self, resolve: Resolve, trial: Trial | None = None) -> Switch:
        try:
            self._resolve(resolve)
            if not trial and self._is_so_already():
                return self._finish("unchanged")
            self._check()
            self._read_ahead()
            self._await_turn()
            self._stage()
            self._drain()
            self._stop()
            self._start_and_verify()
            self._try_out(trial)
            # A trial for its own sake only measures.
            return self._undo(None) if self._record.kind == "trial" else self._commit()
        except Exception as error:
            return self._undo(error)

    def recover(self) -> Switch:
        """Takes over a switch whose daemon died."""
        if self._record.step in (*DISRUPTIVE_STEPS, "install"):
            self._hold.take()
        if self._record.step == "install":
            return self._enforce_commit()
        try:
            # Until its commit step, a candidate hasn't passed its trial.
            may_finish = (
                ("commit",) if self._record.kind in ("upgrade", "trial") else ("start", "verify", "commit")
            )
            if self._record.step not in may_finish or not self._is_still_starting():
                message = f"The daemon or the host went down during the step {self._record.step}."
                raise Failure.of("interrupted", message, "Run the command again.")
            self._start_and_verify()
            return self._commit()
        except Exception as error:
            return self._undo(error)

    def _resolve(self, resolve: Resolve) -> None:
        self._target = target = resolve()
        self._previous = previous = self._parts.units.running().get(self._record.group)
        self._note(
            profile=target and target.profile,
            revision=target and target.id,
            previous_profile=previous and previous.profile,
            previous_revision=previous and previous.id,
        )

    def _is_so_already(self) -> bool:
        committed = self._parts.store.committed().get(self._record.group)
        is_ready = self._target is None or self._state(self._target).is_ready
        return self._target == self._previous == committed and is_ready

    def _check(self) -> None:
        if self._target:
            self._step("check", "Checking the host")
            self._report(
                *preflight.check(
                    self._parts, self._target, self._previous, self._record.forced, self._record.displaced
                )
            )

    def _read_ahead(self) -> None:
        if self._target and (self._previous or self._record.displaced) and self._parts.host().read_ahead:
            files = [file for model in self._target.models for file in model.files]
            if pieces := page_cache.cold_pieces(files):
                self._step("read", "Reading the weights into memory")
                page_cache.read(pieces, self._progress.transfer("weights"))

    def _await_turn(self) -> None:
        if self._target and (neighbours := starting_neighbours(self._parts, self._target)):
            self._step("turn", f"Waiting for {', '.join(neighbours)} to finish starting on the same GPU")
            while set(neighbours) & set(starting_neighbours(self._parts, self._target)):
                self._progress.check()
                time.sleep(TURN_POLL_S)

    def _stage(self) -> None:
        if self._target:
            self._step("stage", "Preparing the unit")
            self._parts.units.stage(self._target)
            if self._target.front:
                self._parts.gateways.publish()

    def _drain(self) -> None:
        """From here to the end, a gateway keeps new requests waiting."""
        self._hold.take()
        if self._hold.has_running_requests and (self._must_stop() or self._record.kind == "trial"):
            self._step("drain", "Letting running requests finish")
            self._report(*self._hold.drain(self._progress.check))

    def _stop(self) -> None:
        self._handover = Handover(self._parts, self._previous, self._target)
        if self._previous and self._must_stop():
            self._step("stop", f"Stopping {self._previous.profile}")
            self._parts.units.stop(self._previous.profile)
            self._release()
        if self._target and (displaced := self._record.displaced):
            self._step("stop", f"Stopping the container {displaced.name}")
            takeover.displace(self._parts, displaced, self._target, self._progress.check)

    def _release(self) -> None:
        if self._previous and self._previous.gpus and self._target and self._target.gpus:
            self._step("release", "Waiting for the GPU's memory to come back")
            if held := self._handover.await_release(self._previous, self._target, self._progress.check):
                if not self._record.forced:
                    raise Failure(held)
                self._report(replace(held, severity="warning"))

    def _start_and_verify(self) -> None:
        if (target := self._target) is None:
            return
        is_fresh = self._state(target).is_idle
        self._step("start", f"Starting {target.profile}", self._parts.store.last_start_s(target.profile))
        began = time.monotonic()
        self._require_started(target, self._progress.run(self._begin_start(target)))
        self._step("verify", "Asking for an answer")
        self._progress.run(lambda: self._verify(target))
        if target.gpus and is_off_its_gpus(target, self._parts.nvml.read()):
            finding = on_cpu(f"{target.profile} answers, but isn't using its GPU.")
            self._report(replace(finding, severity="warning", profile=target.profile))
        self._note(start_s=round(time.monotonic() - began, 2) if is_fresh else None)

    def _try_out(self, trial: Trial | None) -> None:
        if trial and self._target:
            self._step("trial", "Trying it out")
            try:
                self._report(*trial(self._target))
            except StartAgain as request:
                self._step("stop", str(request))
                self._parts.units.stop(self._target.profile)
                if self._target.gpus:
                    self._handover.await_release(self._target, self._target, self._progress.check)
                self._start_and_verify()
                self._try_out(trial)

    def _commit(self) -> Switch:
        self._step("commit", "Committing")
        # An idle stop keeps the group's choice, for the next request to start.
        if self._record.kind != "idle":
            self._parts.store.commit(replace(self._record, step="install"), self._target)
        self._note(step="install")
        # Nothing after the commit may undo it. The daemon's upkeep writes the files again, and reloads.
        try:
            self._parts.units.sync()
            self._parts.gateways.settle()
        except Exception:
            log.exception("writing units after a commit failed")
        self._report(*(it for it in self._parts.units.findings if it.profile == self._record.profile))
        self._warn_of_displaced()
        return self._finish("done")

    def _enforce_commit(self) -> Switch:
        """A power cut between the commit and the unit files has booted the old choice."""
        units = self._parts.units
        self._warn_of_displaced()
        try:
            if (running := units.running().get(self._record.group)) and running != self._target:
                units.stop(running.profile)
            units.sync()
            units.reload()
            if self._target:
                self._require_started(self._target, self._begin_start(self._target)())
                self._verify(self._target)
        except Exception as error:
            self._report(*as_failure(error).findings, *self._explain(self._target))
            return self._finish("failed")
        return self._finish("done")

    def _warn_of_displaced(self) -> None:
        if self._target and self._record.displaced:
            self._report(takeover.farewell(self._parts, self._record.displaced, self._target))

    def _undo(self, error: Exception | None) -> Switch:
        is_disrupted, displaced = self._record.step in DISRUPTIVE_STEPS, self._record.displaced
        self._report(*as_failure(error).findings if error else ())
        if not is_disrupted or (self._target and self._target == self._previous and self._is_left_running()):
            with contextlib.suppress(Failure):
                self._parts.units.sync()
            return self._finish(_outcome(error, "failed" if is_disrupted else "refused"))

        self._note(step="undo")
        self._save_if_possible()
        try:
            # Requests may have got through while there was no daemon.
            self._report(*self._hold.drain(lambda: None) if self._is_recovering else ())
            self._withdraw_target()
            self._restore_previous()
            self._restore_displaced()
        except Exception as second_error:
            self._report(*as_failure(second_error).findings, *self._explain(self._previous))
            name = self._record.previous_profile or (displaced.name if displaced else "the earlier state")
            message = f"Couldn't bring back {name} either. THE GROUP {self._record.group} IS NOT SERVING."
            self._report(
                Finding("rollback-failed", message, "Mend the cause above, then run `hostagent switch`.")
            )
            return self._finish("failed")
        return self._finish(
            "rolled-back" if error and (self._previous or displaced) else _outcome(error, "failed")
        )

    def _withdraw_target(self) -> None:
        # After a reboot the unit may already be running the earlier revision again.
        if self._target and self._is_installed(self._target):
            self._progress.step("undo", f"Withdrawing {self._target.profile}")
            self._parts.units.stop(self._target.profile)
            self._parts.systemd.reset_failed(unit_name(self._target.profile))

    def _restore_previous(self) -> None:
        units, previous = self._parts.units, self._previous
        if previous is None:
            self._report(*self._explain(self._target))
            units.sync()
            return
        self._progress.step(
            "undo", f"Restoring {previous.profile}", self._parts.store.last_start_s(previous.profile)
        )
        if self._target and self._target.profile == previous.profile:
            units.stage(previous)
        # Memory that is late is waited for, but the old model is tried regardless.
        if self._invocation and self._target and self._target.gpus:
            self._handover.await_release(self._target, previous, lambda: None)
        await_start = self._begin_start(previous)
        # The failed run's log is read while the old model loads, so that it costs no downtime.
        self._report(*self._explain(self._target))
        self._require_started(previous, await_start())
        self._verify(previous)
        units.sync()

    def _restore_displaced(self) -> None:
        if self._target and (displaced := self._record.displaced):
            self._progress.step("undo", f"Starting the container {displaced.name} again")
            self._parts.gateways.arrange(self._target.group, None)
            takeover.restore(self._parts, displaced, self._target.start_timeout_s)

    def _begin_start(self, revision: Revision) -> Callable[[], str]:
        """Gives what waits for the job's result."""
        self._parts.gateways.arrange(revision.group, revision.front)
        job = self._parts.systemd.start(unit_name(revision.profile))
        # The unit's own timeout comes first, but doesn't cover a job that waits behind a neighbour's.
        return lambda: ended(job, 2 * revision.start_timeout_s + STOP_DEADLINE_S)

    def _require_started(self, revision: Revision, result: str) -> None:
        unit = unit_name(revision.profile)
        if result == "canceled":
            message = f"Someone else stopped {unit}, or started another profile of its group."
            raise Failure.of("start-cancelled", message, "Run the command again.")
        self._invocation = self._parts.systemd.details(unit).invocation
        if result != "done":
            fix = f"Read its log: hostagent logs {revision.profile}"
            raise Failure(
                Finding("start-failed", f"{revision.profile} didn't start.", fix, profile=revision.profile)
            )

    def _verify(self, revision: Revision) -> None:
        self._parts.servers.verify(revision, self._parts.api_key(revision))

    def _explain(self, revision: Revision | None) -> list[Finding]:
        """The root cause, from the log of the run that just failed and no other."""
        invocation, self._invocation = self._invocation, None
        if revision is None or invocation is None:
            return []
        has_died = any(it.code == "start-failed" for it in self._record.findings[-1:])
        diagnosis = diagnose(
            self._parts.journal.run_log(invocation), RUNTIMES[revision.runtime], has_died, bool(revision.gpus)
        )
        return [replace(finding, profile=revision.profile) for finding in diagnosis.findings]

    def _step(self, name: str, text: str, expected_s: float | None = None) -> None:
        self._progress.check()
        # Noted only once it is stored: a step that couldn't be recorded never began.
        self._parts.store.update(replace(self._record, step=name), self._target)
        self._note(step=name)
        self._progress.step(name, text, expected_s)
        log.info("step", switch=self._record.id, step=name, profile=self._record.profile)

    def _finish(self, outcome: Outcome) -> Switch:
        self._report(*self._hold.losses())
        self._note(outcome=outcome, duration_s=round(max(time.time() - self._record.started_at, 0), 2))
        record = self._record
        self._save_if_possible()
        write = log.info if outcome in ("done", "unchanged", "measured", "cancelled") else log.error
        causes = " ".join(finding.message for finding in record.findings)
        write(
            record.kind,
            switch=record.id,
            profile=record.profile,
            outcome=outcome,
            by=record.actor,
            findings=causes,
        )
        return record

    def _save_if_possible(self) -> None:
        """A full disk must not stop the old model from coming back."""
        try:
            self._parts.store.update(self._record, self._target)
        except Failure as error:
            log.error("recording a switch failed", switch=self._record.id, cause=str(error))

    def _note(self, **changes: Any) -> None:
        self._record = replace(self._record, **changes)

    def _report(self, *findings: Finding) -> None:
        self._note(findings=(*self._record.findings, *findings))
        for finding in findings:
            self._progress.finding(finding)

    def _must_stop(self) -> bool:
        """A revision that someone started by hand needs only to be verified and committed."""
        return not (self._previous and self._previous == self._target and self._is_up(self._previous))

    def _state(self, revision: Revision) -> UnitState:
        return self._parts.units.state(revision.profile)

    def _is_up(self, revision: Revision) -> bool:
        state = self._state(revision)
        return state.is_wanted and not state.awaits_restart

    def _is_still_starting(self) -> bool:
        """Whether the start that the dead daemon asked for is under way or done, and has never failed."""
        if (target := self._target) is None:
            # After a power cut, the boot has brought back what was being stopped.
            return self._record.group not in self._parts.units.running()
        has_died = self._parts.systemd.details(unit_name(target.profile)).restarts > 0
        return self._is_installed(target) and self._is_up(target) and not has_died

    def _is_left_running(self) -> bool:
        with contextlib.suppress(Failure):
            return self._previous is not None and self._is_up(self._previous)
        return False

    def _is_installed(self, revision: Revision) -> bool:
        return self._parts.units.installed(revision.profile) == revision


def _outcome(error: Exception | None, otherwise: Outcome) -> Outcome:
    return "measured" if error is None else "cancelled" if isinstance(error, Cancelled) else otherwise
