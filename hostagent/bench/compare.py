"""Judges two results at each context, against the noise that they show."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Literal, NamedTuple

from hostagent.bench.results import Point, Result
from hostagent.bench.review import review
from hostagent.bench.student import chance_above
from hostagent.findings import Finding

DEFAULT_TOLERANCE = 0.05
# The chance of any false "regressed", shared among all the comparisons of a pair.
FALSE_ALARM_CHANCE = 0.005
# Assumed for one sample where there are too few to measure it.
ASSUMED_NOISE = 0.05
# Two runs differ by more than their repeats show: clocks, temperature.
DRIFT = 0.005
FEWEST_DEGREES = 4
# Points whose variances are within this factor share one estimate of the noise.
ALIKE = 6

Verdict = Literal["regressed", "inconclusive", "improved", "unchanged"]
_WORST_FIRST: tuple[Verdict, ...] = ("regressed", "inconclusive", "improved", "unchanged")


@dataclass(frozen=True)
class Change:
    """Speeds are geometric means, in tokens a second."""

    old: float
    new: float
    change: float
    noise: float
    verdict: Verdict


@dataclass(frozen=True)
class PointChange:
    context: int
    verdict: Verdict
    decode: Change | None
    prefill: Change | None


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    points: tuple[PointChange, ...]
    findings: tuple[Finding, ...]


class _Pair(NamedTuple):
    old: Sequence[float]
    new: Sequence[float]

    @property
    def degrees(self) -> int:
        return len(self.old) + len(self.new) - 2

    @property
    def variance(self) -> float:
        """Of the logarithms, so that it is relative."""
        sides = [[math.log(sample) for sample in side] for side in self]
        squares = sum(
            (value - mean) ** 2 for side, mean in zip(sides, map(fmean, sides), strict=True) for value in side
        )
        return squares / max(self.degrees, 1)


def compare(old: Result, new: Result, tolerance: float = DEFAULT_TOLERANCE) -> Comparison:
    """A loss counts if it is beyond both the noise and `tolerance`. One context's loss is the verdict."""
    before, after = ({point.context: point for point in result.points} for result in (old, new))
    common = sorted(before.keys() & after.keys())
    decode = {it: pair for it in common if all(pair := _Pair(before[it].decode_tps, after[it].decode_tps))}
    prefill = {it: pair for it in common if all(pair := _prefill(before[it], after[it]))}
    chance = FALSE_ALARM_CHANCE / max(len(decode) + len(prefill), 1)
    decodes, prefills = _judge(decode, chance, tolerance), _judge(prefill, chance, tolerance)
    points = []
    for context in sorted(decodes.keys() | prefills.keys()):
        changes = (decodes.get(context), prefills.get(context))
        points.append(PointChange(context, _worst([it.verdict for it in changes if it]), *changes))

    obstacles = list(_obstacles(old, new, points))
    verdict = _worst([point.verdict for point in points])
    # Unlike runs can show nothing; a mere gap doesn't excuse a loss elsewhere.
    if any(it.code != "context-missing" for it in obstacles) or (obstacles and verdict != "regressed"):
        verdict = "inconclusive"
    findings = [*_losses(points), *obstacles, *review(old), *review(new)]
    if any(sum(it.degrees for it in pairs.values()) < FEWEST_DEGREES for pairs in (decode, prefill) if pairs):
        message = (
            f"There are too few repeats to measure the noise, so {ASSUMED_NOISE:.0%} a sample is assumed."
        )
        findings.append(Finding("noise-assumed", message, "Use more repeats to see smaller changes.", "info"))
    return Comparison(verdict, tuple(points), tuple(dict.fromkeys(findings)))


def _prefill(old: Point, new: Point) -> _Pair:
    """Both by the same rule, since a prompt is shorter than its context."""
    if old.prefill_tps and new.prefill_tps:
        return _Pair(old.prefill_tps, new.prefill_tps)
    return _Pair(*([point.context / seconds for seconds in point.ttft_s] for point in (old, new)))


def _judge(pairs: dict[int, _Pair], chance: float, tolerance: float) -> dict[int, Change]:
    spreads = {context: (pair.variance, pair.degrees) for context, pair in pairs.items()}
    changes = {}
    for context, pair in pairs.items():
        own, own_degrees = spreads[context]
        alike = [
            it
            for it in spreads.values()
            if own_degrees < FEWEST_DEGREES or own / ALIKE <= it[0] <= own * ALIKE
        ]
        degrees = sum(count for _, count in alike)
        variance = sum(value * count for value, count in alike) / max(degrees, 1)
        is_measured = degrees >= FEWEST_DEGREES
        noise = math.sqrt(variance) if is_measured else max(math.sqrt(variance), ASSUMED_NOISE)
        error = math.hypot(noise * math.sqrt(1 / len(pair.old) + 1 / len(pair.new)), DRIFT)
        old, new = map(geometric_mean, pair)
        shift, limit = math.log(new / old), -math.log(1 - tolerance)

        verdict: Verdict = "inconclusive"
        if (
            abs(shift) >= limit
            and chance_above(abs(shift) / error, degrees if is_measured else None) < chance
        ):
            verdict = "regressed" if shift < 0 else "improved"
        # Unchanged means that a loss of twice the tolerance is ruled out. Assumed noise can rule out
        # nothing, so there the loss seen must itself be within the tolerance.
        elif chance_above((shift + 2 * limit) / error, degrees) < 0.05 if is_measured else shift > -limit:
            verdict = "unchanged"
        changes[context] = Change(
            round(old, 3), round(new, 3), round(new / old - 1, 4), round(noise, 4), verdict
        )
    return changes


def _worst(verdicts: Sequence[Verdict]) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index, default="inconclusive")


def _losses(points: Sequence[PointChange]) -> Iterator[Finding]:
    for point in points:
        for name, it in (("Decoding", point.decode), ("Prefill", point.prefill)):
            if it and it.verdict in ("regressed", "inconclusive"):
                message = (
                    f"{name} at {point.context:,} tokens went from {it.old:.4g} to {it.new:.4g} tokens/s "
                    f"({it.change:+.0%}; noise {it.noise:.1%})."
                )
                if it.verdict == "regressed":
                    yield Finding(
                        "slower", message, "Compare the attention backends, and the logs of both starts."
                    )
                else:
                    yield Finding("too-noisy", message, "Measure again, with more repeats.", "warning")


def _obstacles(old: Result, new: Result, points: Sequence[PointChange]) -> Iterator[Finding]:
    def obstacle(code: str, message: str) -> Finding:
        return Finding(code, message, "Measure both alike, on an idle server.", "warning")

    if old.gpus is not None and new.gpus is not None and sorted(old.gpus) != sorted(new.gpus):
        cards = [", ".join(result.gpus or ["no GPU"]) for result in (old, new)]
        yield obstacle("different-hardware", f"One result is from {cards[0]}, and the other from {cards[1]}.")
    if old.concurrency != new.concurrency:
        yield obstacle(
            "different-load",
            f"One result has {old.concurrency} request(s) at once, and the other {new.concurrency}.",
        )
    if old.other_traffic or new.other_traffic:
        yield obstacle("different-load", "Other traffic makes these results incomparable.")
    judged = {point.context for point in points}
    if not judged:
        yield obstacle("no-common-context", "The results have no measured context in common.")
    elif gaps := sorted(
        {it.context for it in old.points if it.decode_tps or it.ttft_s} - judged
        | {it.context for it in new.points if it.errors}
    ):
        yield obstacle(
            "context-missing",
            f"The new result lacks, or failed at, {', '.join(f'{it:,}' for it in gaps)} tokens.",
        )
