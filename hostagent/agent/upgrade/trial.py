"""Holds a candidate against its baseline. The cheap checks come first, since it is serving clients."""

from collections.abc import Iterator
from dataclasses import replace

from hostagent.agent.parts import Parts
from hostagent.agent.progress import Progress
from hostagent.agent.upgrade.measuring import Measurer, settings_key, sweep_settings
from hostagent.bench.compare import Comparison, compare
from hostagent.bench.quality import scoring
from hostagent.bench.quality.scoring import Quality
from hostagent.config.profile import UpgradeSettings
from hostagent.findings import Failure, Finding, has_error
from hostagent.records import Baseline
from hostagent.revision import Revision
from hostagent.runtimes import RUNTIMES
from hostagent.runtimes.diagnosis import on_cpu
from hostagent.runtimes.facts import Facts

UNSURE = "could-not-tell"


class Trial:
    def __init__(
        self, parts: Parts, baseline: Baseline, settings: UpgradeSettings, progress: Progress
    ) -> None:
        self._parts, self._baseline, self._settings, self._progress = parts, baseline, settings, progress
        self.comparison: Comparison | None = None
        self.next_baseline: Baseline | None = None
        self.has_found_harm = False

    def __call__(self, candidate: Revision) -> list[Finding]:
        """Raises to have the candidate rolled back, or gives the warnings."""
        old, measurer = self._baseline, Measurer(self._parts, candidate, self._progress)
        warnings = self._passing(self._facts(candidate, old.facts, measurer.facts))
        new = Baseline(measurer.key, candidate.id, old.driver, measurer.facts)
        if old.quality and old.speeds:
            quality = measurer.quality(self._settings.skip_tasks)
            warnings += self._passing(self._quality(old.quality, quality))
            try:
                speeds = measurer.speeds(sweep_settings(self._settings))
            except Failure as error:
                return warnings + self._passing(iter([self._unsure(str(error))]))
            self._progress.check()
            # A context that the profile no longer has isn't a gap.
            kept = tuple(it for it in old.speeds.points if it.context <= (measurer.context or it.context))
            self.comparison = compare(replace(old.speeds, points=kept), speeds, self._settings.max_slowdown)
            warnings += self._passing(self._speeds(self.comparison))
            new = replace(
                new, speeds=speeds, quality=quality, settings=settings_key(self._parts, self._settings)
            )
        self.next_baseline = new
        return warnings

    def _passing(self, observed: Iterator[Finding]) -> list[Finding]:
        if has_error(findings := list(observed)):
            self.has_found_harm = any(it.severity == "error" and it.code != UNSURE for it in findings)
            raise Failure(*findings)
        return findings

    def _unsure(self, cause: str) -> Finding:
        message = f"Couldn't tell whether the new image is as good. {cause}"
        if self._settings.when_unsure == "keep":
            return Finding(UNSURE, message, "It is kept, as upgrade.when_unsure says.", "warning")
        return Finding(UNSURE, message, "Try again, or set upgrade.when_unsure to keep.")

    def _facts(self, candidate: Revision, old: Facts, new: Facts) -> Iterator[Finding]:
        if RUNTIMES[candidate.runtime].log_marks is None:
            return
        if candidate.gpus and new.found_no_gpu and not old.found_no_gpu:
            yield on_cpu("The new image finds no usable GPU.")
        asked = RUNTIMES[candidate.runtime].asked_backend(candidate.args, dict(candidate.env))
        backends = [("attention backend", asked or old.attention_backend, new.attention_backend)]
        if old.draft_attention_backend and new.draft_attention_backend:
            backends.append(
                ("draft's attention backend", old.draft_attention_backend, new.draft_attention_backend)
            )
        for what, before, after in backends:
            if before is None or after is None:
                yield self._unsure(
                    f"The {'new' if after is None else 'old'} image's log doesn't name its {what}."
                )
            elif before != after:
                fix = f"Set attention_backend to {before} to keep it, or to {after} to accept the change."
                yield Finding("backend-changed", f"The {what} went from {before} to {after}.", fix)
        if old.cuda_graphs and new.cuda_graphs is False:
            yield Finding(
                "cuda-graphs-lost",
                "The new image runs without CUDA graphs.",
                "Its speed is judged next.",
                "warning",
            )
        if old.kv_tokens and new.kv_tokens is None:
            yield self._unsure("The new image's log doesn't give the size of its KV cache.")
        elif (
            old.kv_tokens
            and new.kv_tokens
            and new.kv_tokens < old.kv_tokens * (1 - self._settings.max_capacity_loss)
        ):
            message = f"The KV cache went from {old.kv_tokens:,} to {new.kv_tokens:,} tokens."
            yield Finding("kv-cache-shrank", message, "Raise gpu_memory, or upgrade.max_capacity_loss.")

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
            yield self._unsure(" ".join(it.message for it in (*old.findings, *new.findings)))

    def _speeds(self, comparison: Comparison) -> Iterator[Finding]:
        if comparison.verdict == "inconclusive":
            yield self._unsure(" ".join(it.message for it in comparison.findings if it.severity != "info"))
        elif comparison.verdict == "regressed":
            yield from (finding for finding in comparison.findings if finding.code == "slower")
