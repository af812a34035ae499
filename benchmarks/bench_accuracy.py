"""`bench` against real llama-server: its own timings, and how often it is found to regress against itself."""

import itertools
from collections import Counter
from statistics import median

from hostagent.bench.compare import compare
from hostagent.bench.endpoint import Endpoint
from hostagent.bench.sweep import Settings, Sweep
from tests.bench.test_compare import alarm_rate
from tests.machine.smollm import smollm
from tests.machine.vm import free_port
from tests.running import llama_server

RUNS = 21
SHORT = Settings(contexts=(128, 192), output_tokens=8)
FULL_LENGTH = Settings(contexts=(512,))


class Recording(Endpoint):
    timings = []  # noqa: RUF012

    def time_chat(self, request):
        self.timings.append(super().time_chat(request))
        return self.timings[-1]


def main():
    for longest in (2048, 16384, 131072):
        print(
            f"Simulated to {longest}: {alarm_rate(longest, 0, 5000):.2%} false alarms, "
            f"{alarm_rate(longest, 0.1, 5000):.1%} caught"
        )
    port, results = free_port(), []
    # One thread, so that the client has a core of its own.
    with llama_server(
        ["-m", smollm(), "--port", port, "-c", 512, "-np", 1, "-t", 1, "--metrics", "--cache-ram", 0]
    ):
        Sweep(Recording(f"http://127.0.0.1:{port}"), FULL_LENGTH, lambda _: None).run()
        for _ in range(RUNS):
            sweep = Sweep(Endpoint(f"http://127.0.0.1:{port}"), SHORT, lambda _: None)
            sweep.run()
            results.append(sweep.result())
    errors = {
        "decode": [
            (it.output_tokens - 1) / it.decode_s / it.server_timings["predicted_per_second"] - 1
            for it in Recording.timings
        ],
        "prefill": [
            it.prompt_tokens / it.ttft_s / it.server_timings["prompt_per_second"] - 1
            for it in Recording.timings
        ],
    }
    for name, values in errors.items():
        within = sum(abs(it) <= 0.05 for it in values)
        print(
            f"{name} against the server's timings: median {median(values):+.1%}; "
            f"{within} of {len(values)} within 5%"
        )
    comparisons = [compare(old, new) for old, new in itertools.pairwise(results)]
    print(f"Each run against the one before: {dict(Counter(it.verdict for it in comparisons))}")
    print(
        "Median noise in decoding: "
        f"{median(point.decode.noise for it in comparisons for point in it.points):.1%}"
    )


if __name__ == "__main__":
    main()
