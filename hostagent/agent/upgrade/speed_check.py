"""Holds the contest of speeds between the two revisions of an upgrade."""

from dataclasses import replace

from hostagent.agent.parts import Parts
from hostagent.agent.progress import Progress
from hostagent.agent.switch.floor import Floor
from hostagent.agent.upgrade.measuring import Measurer
from hostagent.bench.contest import bursts, estimates
from hostagent.bench.contest.budget import Budget
from hostagent.bench.contest.estimates import Side
from hostagent.bench.contest.judging import Rules
from hostagent.bench.contest.schedule import Contest, Source, default_contexts
from hostagent.bench.notebook import Notebook
from hostagent.config.profile import UpgradeSettings
from hostagent.revision import Revision
from hostagent.runtimes import RUNTIMES


def rules_for(settings: UpgradeSettings, longest: int, uses_gpus: bool) -> Rules:
    rules = Rules(
        tuple(sorted({min(context, longest) for context in settings.contexts})) or default_contexts(longest),
        settings.max_slowdown,
        max(settings.repeats, estimates.FEWEST_BURSTS),
    )
    return rules if uses_gpus else replace(rules, least_drift=estimates.CPU_DRIFT)


def burst_tokens(settings: UpgradeSettings, has_draft: bool) -> int:
    if "output_tokens" in settings.model_fields_set:
        return settings.output_tokens
    return bursts.TOKENS_WITH_A_DRAFT if has_draft else bursts.TOKENS


class SpeedCheck:
    def __init__(
        self,
        parts: Parts,
        settings: UpgradeSettings,
        new: Revision,
        notebook: Notebook,
        budget: Budget,
        progress: Progress,
    ) -> None:
        self._parts, self._notebook, self._budget, self._progress = parts, notebook, budget, progress
        self._tokens = burst_tokens(settings, RUNTIMES[new.runtime].has_draft(new.args))
        rules = rules_for(settings, notebook.longest, bool(new.gpus))
        self.contest = Contest(rules, budget, lambda text: progress.step("measure", text))

    def begin_with(self, old: Measurer) -> None:
        """Before the old image is stopped. The caller holds its clients."""
        with self._budget.running():
            self.contest.run("old", self._source(old))

    def finish(self, new: Measurer, floor: Floor) -> None:
        def bring(side: Side) -> Source:
            assert floor.old
            floor.give_to(revision := floor.old if side == "old" else floor.new)
            return self._source(Measurer(self._parts, revision, self._progress))

        with floor.undisturbed(), self._budget.running():
            if floor.is_shared:
                self.contest.alternate(bring("old"), self._source(new))
            else:
                self.contest.take_turns(self._source(new), bring, floor.has_wakes)

    def _source(self, measurer: Measurer) -> Source:
        return measurer.bursts(self._notebook, self._tokens, self._budget.left_s)
