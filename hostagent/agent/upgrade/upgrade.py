"""A newer image, kept only if it is no worse."""

import time
from collections.abc import Iterator
from dataclasses import asdict, replace

from hostagent import revision as revisions
from hostagent.agent import results
from hostagent.agent.progress import Progress
from hostagent.agent.results import describe
from hostagent.agent.switch import preflight
from hostagent.agent.switch.attempt import step_skipped
from hostagent.agent.switch.operations import Operations, report
from hostagent.agent.switch.resolve import Resolver
from hostagent.agent.upgrade.measuring import Measurer, settings_key
from hostagent.agent.upgrade.setup_checks import not_checked
from hostagent.agent.upgrade.trial import UNSURE, Trial
from hostagent.exits import Exit
from hostagent.findings import Failure, Finding, Refused
from hostagent.revision import Image, Revision
from hostagent.runtimes import RUNTIMES
from hostagent.runtimes.flags import Flags
from hostagent.state.records import Baseline, Rejection, Switch, Upgraded


class Upgrade:
    def __init__(self, operations: Operations, current: Revision, progress: Progress) -> None:
        self._operations, self._parts = operations, operations.parts
        self._current, self._progress = current, progress
        configuration = self._parts.configuration()
        self._resolver = Resolver(self._parts, configuration, current.profile)
        self._settings = configuration.profile(current.profile).upgrade
        self._findings: list[Finding] = []
        self._candidate = self._fetch()
        rejection = self._parts.store.rejection(current.profile, str(self._candidate.image.id))
        self._rejection = (
            rejection if rejection and rejection.revision in (None, self._candidate.id) else None
        )
        profile, host = configuration.profile(current.profile), configuration.valid_host()
        as_filed = revisions.rebuild(current, current.profile, profile, host, self._parts.nvml.read)
        self._is_edited = as_filed != current and profile.image == current.image.reference

    def require_digest(self, digest: str) -> None:
        if (image := self._candidate.image).digest != digest:
            message = f"{image.reference} names {image.digest or 'no digest'} now, not {digest[:80]}."
            raise Refused.of(
                "digest-differs", message, "The tag has moved. Begin again, or name a fixed tag."
            )

    def check(self) -> results.UpgradeCheck:
        """What moved."""
        findings = []
        if self._rejection and self._has_moved:
            message = f"This image was rejected before: {self._rejection.reason}"
            findings.append(
                Finding(
                    "image-rejected",
                    message,
                    "Add --retry to try it again.",
                    "warning",
                    self._current.profile,
                )
            )
        return {
            "profile": self._current.profile,
            "group": self._current.group,
            "moved": self._has_moved,
            "current": describe(self._current),
            "candidate": describe(self._candidate),
            "findings": results.listed(findings),
            "exit_code": Exit.DONE,
        }

    def run(self, actor: str, retry: bool, force: bool) -> results.UpgradeSkipped | results.UpgradeTried:
        """The caller has the group's turn."""
        if not self._has_moved or (self._rejection and not retry):
            return results.UpgradeSkipped(
                **self.check(), outcome="skipped" if self._has_moved else "unchanged"
            )
        parts, current, candidate = self._parts, self._current, self._candidate
        trials: list[Trial] = []

        def prepare() -> Revision:
            if RUNTIMES[current.runtime].log_marks:
                # Only its log says which attention backend a server has chosen.
                parts.journal.require_readable()
            if dropped := list(self._dropped_flags()):
                raise Refused(*dropped)
            # The transaction checks again, but a baseline takes too long to spend on what can't start.
            preflight.check(parts, candidate, current, force)
            trials.append(Trial(parts, self._baseline(), self._settings, self._progress))
            return candidate

        record = Switch("upgrade", current.group, current.profile, actor, time.time(), forced=force)
        with self._operations.tags.following(current.profile, candidate.image.reference):
            record = self._operations.transact(
                record, self._progress, prepare, lambda target: trials[0](target)
            )
        record = replace(record, findings=(*self._findings, *record.findings))
        trial = trials[0] if trials else None
        try:
            self._remember(record, trial)
        except Failure as error:
            unstored = step_skipped(f"What this upgrade measured couldn't be stored. {error}")
            record = replace(record, findings=(*record.findings, unstored))
        comparison = asdict(trial.comparison) if trial and trial.comparison else None
        tried: results.UpgradeTried = {**self.check(), **report(parts, record), "comparison": comparison}
        return tried

    @property
    def _has_moved(self) -> bool:
        return self._candidate.image.id != self._current.image.id

    def _fetch(self) -> Revision:
        """The tag goes back at once, so that no other tool takes an untried image either."""
        known = self._resolver.local()
        with self._operations.tags.following(self._current.profile, known.image.reference):
            candidate = self._resolver.fetch(known, self._progress, refresh_image=True)
            # No tag names it now, so `prune` would take it.
            self._parts.store.set_candidate(candidate.profile, candidate.image.id)
        return candidate

    def _dropped_flags(self) -> Iterator[Finding]:
        """Only those that the old image lists, since a listing may leave out some that work."""
        self._progress.step("flags", "Checking the flags against the new image")
        old, new = (self._listed_flags(revision.image) for revision in (self._current, self._candidate))
        # Every server has a port, so a listing without one wasn't understood.
        if "--port" not in new:
            if "--port" in old:
                self._findings.append(not_checked("The flags", "the new image doesn't list them"))
            return
        for name in sorted({flag.name for flag in Flags(self._candidate.args).all} & old - new):
            yield Finding(
                "flag-removed", f"The new image no longer has the flag {name}.", "Change it in the profile."
            )

    def _listed_flags(self, image: Image) -> set[str]:
        runtime = RUNTIMES[self._candidate.runtime]
        query = runtime.flags_query(self._candidate.entrypoint)
        return runtime.read_flags(self._parts.podman.output_of(image, *query)) if query else set()

    def _baseline(self) -> Baseline:
        measurer, store = Measurer(self._parts, self._current, self._progress), self._parts.store
        stored = store.baseline(self._current.profile)
        if (
            stored
            and stored.key == measurer.key
            and stored.settings == settings_key(self._parts, self._settings)
        ):
            # A later hostagent may read the same start better, but the journal may have dropped it by now.
            backend = measurer.facts.attention_backend or stored.facts.attention_backend
            return replace(stored, facts=replace(stored.facts, attention_backend=backend))
        self._progress.step("baseline", "Taking a baseline")
        with self._parts.gateways.hold(self._current.group, "an upgrade's baseline") as hold:
            self._findings += hold.drain(self._progress.check)
            baseline = measurer.baseline(self._settings)
            self._findings += hold.losses()
        if not baseline.flaws:
            store.set_baseline(self._current.profile, baseline)
        elif self._settings.when_unsure != "keep":
            message = f"The running image gave no baseline to compare with. {' '.join(baseline.flaws)}"
            raise Refused.of(UNSURE, message, "Try again when it is idle, or see upgrade.skip_tasks.")
        return baseline

    def _remember(self, record: Switch, trial: Trial | None) -> None:
        store, name, image = self._parts.store, self._current.profile, self._candidate.image
        codes = {finding.code for finding in record.findings}
        if trial and trial.comparison:
            store.set_last_upgrade(Upgraded(name, time.time(), record.outcome, trial.comparison))
        if record.outcome == "done":
            store.set_rejection(name, str(image.id), None)
            if trial and trial.next_baseline and not trial.next_baseline.flaws:
                store.set_baseline(name, trial.next_baseline)
        # A doubt or a Ctrl-C says nothing against the image.
        elif (trial and trial.has_found_harm) or codes & {"start-failed", "no-answer"}:
            reason = " ".join(finding.message for finding in record.findings if finding.severity == "error")
            store.set_rejection(
                name,
                str(image.id),
                Rejection(time.time(), reason, self._candidate.id if self._is_edited else None),
            )
