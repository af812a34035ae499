"""The metrics of a vLLM that batches its clients' requests, from a model of what each step costs."""

import itertools
import math
import random
from collections import Counter

BUCKETS = [*(first * 10**power for power in range(6) for first in (1, 2, 5)), math.inf]


def steps_per_second(speeds):
    """Runs straight between the measured contexts, and on past the last."""

    def at(context):
        pairs = list(itertools.pairwise(speeds))
        low, high = next((pair for pair in pairs if context <= pair[1]), pairs[-1])
        share = max(context - low, 0) / (high - low)
        return 1 / ((1 - share) / speeds[low] + share / speeds[high])

    return at


class Engine:
    def __init__(self, speed_at, seed=0):
        self.speed_at, self.acceptance, self.preemptions = speed_at, 0, 0
        self.prefill_tps, self.dice, self.totals = 8000, random.Random(seed), Counter()

    def serve(self, *requests):
        """Each has its prompt's tokens, those of them that are cached, and its answer's. All come at once."""
        totals, noise = self.totals, self.dice.lognormvariate(0, 0.03)
        alone_s, per_step = 1 / self.speed_at(0), 1 + 3 * self.acceptance
        batch = sorted((math.ceil(answer / per_step), prompt) for prompt, _, answer in requests)
        reading_s = [
            (prompt - cached) * (1 + (prompt + cached) / 131072) / self.prefill_tps * noise
            for prompt, cached, _ in requests
        ]
        done = 0
        for place, (steps, _) in enumerate(batch):
            step_s = alone_s * (1 + 0.02 * (len(batch) - place - 1))
            step_s += sum(1 / self.speed_at(prompt) - alone_s for _, prompt in batch[place:])
            totals["inter_token_latency_seconds_sum"] += (
                (steps - done) * step_s * (len(batch) - place) * noise
            )
            done = steps
        # Each prompt is read while the earlier requests wait for their next step.
        totals["inter_token_latency_seconds_sum"] += sum(map(math.prod, enumerate(reading_s)))
        steps = sum(steps for steps, _ in batch)
        totals.update(
            request_prompt_tokens_count=len(requests),
            request_prompt_tokens_sum=sum(prompt for prompt, _, _ in requests),
            request_prefill_kv_computed_tokens_sum=sum(prompt - cached for prompt, cached, _ in requests),
            request_prefill_time_seconds_sum=sum(reading_s),
            request_generation_tokens_sum=sum(answer + 1 for _, _, answer in requests),
            inter_token_latency_seconds_count=steps,
            iteration_tokens_total_count=done + len(requests),
            spec_decode_num_draft_tokens_total=3 * steps * bool(self.acceptance),
            spec_decode_num_accepted_tokens_total=round(3 * steps * self.acceptance),
            num_preemptions_total=self.preemptions,
        )
        for limit in BUCKETS:
            name = f'request_prompt_tokens_bucket{{le="{"+Inf" if limit == math.inf else float(limit)}"}}'
            totals[name] += sum(prompt <= limit for prompt, _, _ in requests)

    def page(self):
        return "".join(f"vllm:{name} {float(value)}\n" for name, value in self.totals.items())
