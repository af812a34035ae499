"""Starting a model's unit, and finding out why a start failed. Both directions of a switch need these."""

import signal
from collections.abc import Callable
from dataclasses import replace

from hostagent.agent import uses
from hostagent.agent.switch.attempt import Attempt, Run
from hostagent.agent.units import STOP_DEADLINE_S
from hostagent.findings import Failure, Finding
from hostagent.host.unit_state import ended
from hostagent.quadlet import unit_name
from hostagent.revision import Revision
from hostagent.runtimes import RUNTIMES
from hostagent.runtimes.diagnosis import diagnose


class Overruled(Failure):
    """Someone else has stopped the unit, or started a rival."""


def begin(parts: uses.ModelUnits, revision: Revision) -> Callable[[], str]:
    """Gives what waits for the job's result."""
    job = parts.systemd.start(unit_name(revision.profile))
    # The unit's own timeout comes first, but doesn't cover a job that waits behind a neighbour's.
    return lambda: ended(job, 2 * revision.start_timeout_s + STOP_DEADLINE_S)


def require_started(attempt: Attempt, parts: uses.ModelUnits, revision: Revision, result: str) -> None:
    name, unit = revision.profile, unit_name(revision.profile)
    if result == "canceled":
        message = f"Someone else stopped {unit}, or started another profile of its group."
        raise Overruled.of("start-cancelled", message, "Run the command again.")
    with attempt.incidentally(f"find the log of {name}"):
        if (details := parts.systemd.details(unit)).invocation:
            attempt.last_run = Run(revision, details.invocation, result != "done", details.exit_status)
    if result != "done":
        fix = f"Read its log: hostagent logs {name}"
        raise Failure(Finding("start-failed", f"{name} didn't start.", fix, profile=name))


def explain(attempt: Attempt, parts: uses.Logs) -> None:
    """Reports the root cause, from the log of the run that has just failed and no other."""
    run, attempt.last_run = attempt.last_run, None
    if run is None:
        return
    with attempt.incidentally(f"read the log of {run.revision.profile}"):
        runtime, log = RUNTIMES[run.revision.runtime], parts.journal.run_log(run.invocation)
        if not log and (problem := parts.journal.problem()):
            attempt.report(problem)
            return
        for finding in diagnose(log, runtime, run.has_died, bool(run.revision.gpus)).findings:
            attempt.report(replace(_with_exit_status(finding, run.exit_status), profile=run.revision.profile))


def _with_exit_status(finding: Finding, status: int | None) -> Finding:
    if finding.code != "unknown-cause" or not status:
        return finding
    if status == 128 + signal.SIGTERM:
        message = f"Something stopped it with SIGTERM, as `podman stop` does (exit status {status})."
        return Finding("server-stopped", message, "Find out who stopped its container: podman events")
    return replace(finding, message=f"{finding.message} (Its exit status was {status}.)")
