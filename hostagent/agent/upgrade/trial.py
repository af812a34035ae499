"""Holds a candidate against its baseline. The cheap checks come first, since it is serving clients."""

from collections.abc import Iterator
from dataclasses import replace

from hostagent.agent.parts import Parts
from hostagent.agent.progress import Progress
from hostagent.agent.switch.attempt import StartAgain
from hostagent.agent.upgrade import setup_checks
from hostagent.agent.upgrade.measuring import Measurer, settings_key, sweep_settings
from hostagent.bench import pooling
from hostagent.bench.compare import Comparison, compare
from hostagent.bench.endpoint import RequestFailed
from hostagent.bench.quality import scoring
from hostagent.bench.quality.scoring import Quality
from hostagent.config.profile import UpgradeSettings
from hostagent.findings import Failure, Finding, has_error
from hostagent.revision import Revision
from hostagent.state.records import Baseline

UNSURE = "could-not-tell"


class Trial:
    def __init__(
        self, parts: Parts, baseline: Baseline, settings: UpgradeSettings, progress: Progress
    ) -> None:
        self._parts, self._baseline, self._settings, self._progress = parts, baseline, settings, progress
        self.comparison: Comparison | None = None
        self.next_baseline: Baseline | None = None
        self.has_found_harm = False
        self._has_restarted = False

    def __call__(self, candidate: Revision) -> list[Finding]:
        """Raises to have the candidate rolled back, or gives the warnings."""
        old, measurer = self._baseline, Measurer(self._parts, candidate, self._progress)
        allowed_loss = self._settings.max_capacity_loss
        # Compiling takes memory while the cache is sized, and a new release's first start always compiles.
        may_have_compiled = not self._has_restarted and measurer.facts.cuda_graphs is not False
        if may_have_compiled and setup_checks.has_shrunk(old.facts, measurer.facts, allowed_loss):
            self._has_restarted = True
            raise StartAgain("Starting it again, since a first start can leave a smaller KV cache")
        warnings = self._passing(setup_checks.compare(candidate, old.facts, measurer.facts, allowed_loss))
        new = Baseline(measurer.key, candidate.id, old.driver, measurer.facts)
        if old.task:
            self._passing(self._outputs(old.task, measurer))
        if old.sees_images:
            warnings += self._passing(self._vision(measurer))
        if old.quality and old.speeds:
            quality = measurer.quality(self._settings.skip_tasks)
            warnings += self._passing(self._quality(old.quality, quality))
            try:
                speeds = measurer.speeds(sweep_settings(self._settings))
            except Failure as error:
                return warnings + self._passing(iter([self._unsure(str(error))]))
            self._progress.check()
            # A context that the profile no longer has isn't a gap.
            kept = tuple(
                point for point in old.speeds.points if point.context <= (measurer.context or point.context)
            )
            self.comparison = compare(replace(old.speeds, points=kept), speeds, self._settings.max_slowdown)
            warnings += self._passing(self._speeds(self.comparison))
            new = replace(
                new,
                speeds=speeds,
                quality=quality,
                settings=settings_key(self._parts, self._settings),
                sees_images=old.sees_images,
            )
        self.next_baseline = new
        return warnings

    def _passing(self, observed: Iterator[Finding]) -> list[Finding]:
        if has_error(findings := list(observed)):
            self.has_found_harm = any(
                finding.severity == "error" and finding.code != UNSURE for finding in findings
            )
            raise Failure(*findings)
        return findings

    def _unsure(self, cause: str) -> Finding:
        message = f"Couldn't tell whether the new image is as good. {cause}"
        if self._settings.when_unsure == "keep":
            return Finding(UNSURE, message, "It is kept, as upgrade.when_unsure says.", "warning")
        return Finding(UNSURE, message, "Try again, or set upgrade.when_unsure to keep.")

    def _outputs(self, task: str, measurer: Measurer) -> Iterator[Finding]:
        try:
            yield from pooling.compare(task, self._baseline.outputs, measurer.outputs(task))
        except RequestFailed as failure:
            yield Finding(
                "answers-changed",
                f"The old image served {task}, but now {failure.cause}.",
                "Keep the old image.",
            )

    def _vision(self, measurer: Measurer) -> Iterator[Finding]:
        try:
            if not measurer.sees_images():
                message = "The old image took pictures, and the new one doesn't."
                yield Finding("vision-lost", message, "Keep the old image.")
        except RequestFailed as failure:
            yield self._unsure(f"It was shown a picture, but {failure.cause}.")

    def _quality(self, old: Quality, new: Quality) -> Iterator[Finding]:
        change = scoring.compare(old, new)
        for task in change.newly_failing:
            yield Finding(
                "task-broke",
                f"The task {task.name} passed before, and now {task.reason}.",
                "Keep the old image.",
            )
        if change.verdict == "worse" and not change.newly_failing:
            yield Finding(
                "quality-worse", f"The score went from {old.score} to {new.score}.", "Keep the old image."
            )
        if change.verdict == "unknown":
            yield self._unsure(" ".join(finding.message for finding in (*old.findings, *new.findings)))

    def _speeds(self, comparison: Comparison) -> Iterator[Finding]:
        if comparison.verdict == "inconclusive":
            yield self._unsure(
                " ".join(finding.message for finding in comparison.findings if finding.severity != "info")
            )
        elif comparison.verdict == "regressed":
            yield from (finding for finding in comparison.findings if finding.code == "slower")
