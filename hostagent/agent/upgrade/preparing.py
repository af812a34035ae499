"""What an upgrade learns from the old image, while that still serves."""

from dataclasses import replace

from hostagent.agent.parts import Parts
from hostagent.agent.progress import Progress
from hostagent.agent.switch import overlap
from hostagent.agent.upgrade import answer_checks
from hostagent.agent.upgrade.answer_checks import UNSURE
from hostagent.agent.upgrade.measuring import Measurer, planned_context, settings_key, trial_tasks
from hostagent.agent.upgrade.setup_checks import not_checked
from hostagent.agent.upgrade.speed_check import SpeedCheck
from hostagent.agent.upgrade.trial import FINGERPRINT_SHARE, Trial
from hostagent.bench.contest.schedule import SHORT_CONTEXT
from hostagent.bench.endpoint import RequestFailed
from hostagent.config.profile import UpgradeSettings
from hostagent.findings import Finding, Refused
from hostagent.host import examining
from hostagent.revision import Revision
from hostagent.state.records import Baseline


class Preparation:
    def __init__(
        self, parts: Parts, old: Revision, new: Revision, settings: UpgradeSettings, progress: Progress
    ) -> None:
        self._parts, self._old, self._new, self._settings, self._progress = (
            parts,
            old,
            new,
            settings,
            progress,
        )
        self.findings: list[Finding] = []

    def trial(self) -> Trial:
        measurer = Measurer(self._parts, self._old, self._progress)
        self._require_sandbox(measurer)
        trial = Trial(self._parts, self._abilities(measurer), self._settings, self._progress)
        self._require_none(trial.baseline.flaws)
        if trial.baseline.quality:
            try:
                self._add_answers_and_speeds(trial, measurer)
            except RequestFailed as failure:
                self._require_none([str(failure)])
                self.findings.append(not_checked("The speed", "the old image failed a request"))
        return trial

    def _require_sandbox(self, measurer: Measurer) -> None:
        """Before the tasks, and not in the middle of them."""
        is_needed = any(task.python for task in trial_tasks(self._parts, self._settings))
        if is_needed and self._settings.when_unsure != "keep" and measurer.task() == "completion":
            self._progress.run(lambda: examining.sandbox_image(self._parts.host(), self._parts.podman))

    def _abilities(self, measurer: Measurer) -> Baseline:
        """A stored pass is asked for again before it can convict. A stored failure isn't."""
        parts, stored = self._parts, self._parts.store.baseline(self._old.profile)
        key = measurer.key, settings_key(parts, self._settings)
        if not stored or (stored.key, stored.settings) != key:
            self._progress.step("baseline", "Taking a baseline")
            return measurer.abilities(self._settings)
        self._progress.step("baseline", "Checking the stored baseline")
        results = stored.quality.tasks if stored.quality else ()
        failures = tuple(task for task in results if task.outcome == "fail")
        baseline = measurer.abilities(self._settings, [task.name for task in failures])
        quality = baseline.quality and replace(baseline.quality, tasks=(*baseline.quality.tasks, *failures))
        # A later hostagent may read the same start better, but the journal may have dropped it by now.
        backend = measurer.facts.attention_backend or stored.facts.attention_backend
        return replace(baseline, quality=quality, facts=replace(stored.facts, attention_backend=backend))

    def _add_answers_and_speeds(self, trial: Trial, measurer: Measurer) -> None:
        parts, settings, wanted = self._parts, self._settings, self._longest(measurer)
        within_s = None if settings.contexts else FINGERPRINT_SHARE * settings.budget_s
        answers = answer_checks.longest_fingerprint(measurer, wanted, within_s)
        if (longest := answers.notebook.longest) < wanted:
            reason = "reading them would take too much of upgrade.budget"
            self.findings.append(not_checked(f"Contexts above {longest:,} tokens", reason))
        if not trial.baseline.flaws:
            parts.store.set_baseline(self._old.profile, replace(trial.baseline, fingerprint=answers.brief))
        if answer_checks.have_one_model(self._old, self._new):
            trial.baseline = replace(trial.baseline, fingerprint=answers)
        check = SpeedCheck(parts, settings, self._new, answers.notebook, trial.budget, self._progress)
        if not overlap.is_expected(parts, self._old, self._new):
            with parts.gateways.hold(self._old.group, "an upgrade's baseline") as hold:
                self.findings += hold.drain(self._progress.check)
                check.begin_with(measurer)
                self.findings += hold.losses()
        trial.speed_check = check

    def _longest(self, measurer: Measurer) -> int:
        """A context that only one of the two has isn't a gap."""
        planned = planned_context(self._parts, self._new, self._parts.nvml.read())
        limits = (measurer.told_context(), planned, max(self._settings.contexts, default=None))
        return min(filter(None, limits), default=SHORT_CONTEXT)

    def _require_none(self, flaws: list[str]) -> None:
        if flaws and self._settings.when_unsure != "keep":
            message = f"The running image gave no baseline to compare with. {' '.join(flaws)}"
            raise Refused.of(UNSURE, message, "Try again when it is idle, or see upgrade.skip_tasks.")
