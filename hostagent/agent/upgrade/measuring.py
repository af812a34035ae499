"""Measures the revision that is running."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import replace

from hostagent.agent.parts import Parts
from hostagent.agent.progress import Cancelled, Progress
from hostagent.agent.watch import start_facts
from hostagent.bench import probes
from hostagent.bench.endpoint import Endpoint, RequestFailed
from hostagent.bench.quality import tasks
from hostagent.bench.quality.scoring import Quality
from hostagent.bench.results import Result
from hostagent.bench.sweep import Settings, Sweep
from hostagent.config.profile import UpgradeSettings
from hostagent.host import examining
from hostagent.host.server import possible_tasks
from hostagent.memory import cards
from hostagent.planning.planner import Planner, measurement_key
from hostagent.planning.shapes import Shapes
from hostagent.quadlet import server_unit
from hostagent.revision import Revision
from hostagent.state.records import Baseline


class Measurer:
    def __init__(self, parts: Parts, revision: Revision, progress: Progress) -> None:
        self._parts, self._revision, self._progress = parts, revision, progress
        self._endpoint = Endpoint(revision.server_url, parts.api_key(revision), progress.check)
        self._reading = parts.nvml.read()
        self.key = measurement_key(revision, self._reading)
        self.facts = start_facts.read(
            parts, revision, parts.systemd.details(server_unit(revision)).invocation
        )
        self.context = Planner(parts.host(), self._reading, Shapes(None)).demand(revision).sizing.context

    def speeds(self, settings: Settings) -> Result:
        """A cancellation gives what was measured by then."""
        sweep = Sweep(self._endpoint, settings, self._report, used_bytes=self._used_bytes)
        with contextlib.suppress(Cancelled):
            self._progress.run(lambda: sweep.run(self.context))
        revision, own = self._revision, [cards.find(self._reading.cards, gpu) for gpu in self._revision.gpus]
        return replace(
            sweep.result(),
            profile=revision.profile,
            revision=revision.id,
            image=revision.image.exact_name,
            version=self.facts.version or revision.image.release.version,
            attention_backend=self.facts.attention_backend,
            gpus=tuple(card.name for card in own if card) if all(own) else None,
            driver=self._reading.driver,
        )

    def quality(self, skipped: Sequence[str]) -> Quality:
        parts = self._parts
        examiner = examining.examiner(parts.locations.config, parts.host(), parts.podman, skipped)
        quality = self._progress.run(
            lambda: examiner.examine(self._endpoint, self._report, context=self.context)
        )
        return replace(quality, profile=self._revision.profile)

    def task(self) -> str:
        if self._revision.probe == "health":
            return "health"
        return self._progress.run(lambda: probes.find_task(self._endpoint, possible_tasks(self._revision)))

    def outputs(self, task: str) -> probes.Vectors:
        return self._progress.run(lambda: probes.outputs(self._endpoint, self._model(), task))

    def sees_images(self) -> bool:
        return self._progress.run(lambda: probes.sees_images(self._endpoint, self._model()))

    def baseline(self, settings: UpgradeSettings) -> Baseline:
        baseline = Baseline(self.key, self._revision.id, self._reading.driver, self.facts)
        if (task := self.task()) == "health":
            return baseline
        if task != "completion":
            return replace(baseline, task=task, outputs=self.outputs(task))
        # What the old image can't show, the new one isn't held to.
        with contextlib.suppress(RequestFailed):
            baseline = replace(baseline, sees_images=self.sees_images())
        baseline = replace(
            baseline,
            quality=self.quality(settings.skip_tasks),
            speeds=self.speeds(sweep_settings(settings)),
            settings=settings_key(self._parts, settings),
        )
        self._progress.check()
        return baseline

    def _model(self) -> str:
        return str(self._endpoint.models()[0]["id"])

    def _used_bytes(self) -> int | None:
        found = self._parts.nvml.read().cards if self._revision.gpus else ()
        return max(
            (card.used_by(self._revision.profile, self._revision.id) or 0 for card in found), default=None
        )

    def _report(self, text: str) -> None:
        self._progress.step("measure", text)


def sweep_settings(settings: UpgradeSettings) -> Settings:
    return Settings(settings.contexts, settings.repeats, settings.output_tokens)


def settings_key(parts: Parts, settings: UpgradeSettings) -> str:
    """A baseline holds only for the sweep and the tasks that made it."""
    chosen = tasks.load(tasks.files_in(parts.locations.config), settings.skip_tasks)
    return hashlib.sha256(repr((sweep_settings(settings), chosen)).encode()).hexdigest()[:12]
