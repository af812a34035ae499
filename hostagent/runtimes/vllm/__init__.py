"""vLLM's OpenAI-compatible server."""

from collections.abc import Iterator, Sequence

from hostagent.config.folder import Mistake
from hostagent.config.profile import Profile
from hostagent.memory.needs import Sizing
from hostagent.runtimes.base import (
    MODEL_KEYS,
    ActivityMetrics,
    Launch,
    Release,
    Runtime,
    Surroundings,
    Workload,
)
from hostagent.runtimes.facts import Facts
from hostagent.runtimes.vllm import arguments, log, memory, releases


class Vllm(Runtime):
    name = "vllm"
    keys = MODEL_KEYS | arguments.KEY_FLAGS.keys()
    key_flags = arguments.KEY_FLAGS
    reserved_flags = arguments.RESERVED_FLAGS
    weight_format = "safetensors"
    # A five-minute start takes several times as long with cold compile caches.
    start_timeout_s = 1800
    api_key_variable = "VLLM_API_KEY"
    causes = log.CAUSES
    log_marks = log.MARKS
    activity_metrics = ActivityMetrics(
        "vllm:num_requests_running", ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
    )

    def launch(self, profile: Profile, surroundings: Surroundings) -> Launch:
        return arguments.launch(profile, surroundings)

    def gpus(self, profile: Profile) -> tuple[str, ...]:
        if profile.gpus is None:
            return tuple(str(index) for index in range(arguments.ranks(profile)))
        return profile.gpus

    def sizing(self, workload: Workload) -> Sizing:
        return memory.sizing(workload)

    def read_log(self, lines: Sequence[str]) -> Facts:
        return log.read(lines)

    def release_of_tag(self, tag: str) -> Release:
        return releases.of_version(tag)

    def release_query(self, profile: Profile) -> tuple[Sequence[str], Sequence[str]]:
        # `vllm --version` takes seconds and wants a GPU.
        return ["python3"], ["-c", "import importlib.metadata as m; print('vllm', m.version('vllm'))"]

    def read_release(self, tag: str, output: str) -> Release:
        versions = [line.removeprefix("vllm ") for line in output.splitlines() if line.startswith("vllm ")]
        return releases.of_version(versions[-1].strip() if versions else tag)

    def review(self, profile: Profile) -> Iterator[Mistake]:
        yield from super().review(profile)
        if profile.gpus and len(profile.gpus) != (ranks := arguments.ranks(profile)):
            message = f"{len(profile.gpus)} GPUs are listed, but the server would use {ranks}."
            fix = f"Set tensor_parallel to {len(profile.gpus)}, or list {ranks}."
            yield Mistake(("gpus",), "bad-value", message, fix)
        for key, model in (("model", profile.model), ("draft", profile.draft and profile.draft.model)):
            if model and (model.endswith(".gguf") or ":" in model):
                message = "vLLM takes a folder or a repository of safetensors, not a GGUF."
                yield Mistake(
                    (key,), "bad-value", message, "Use the runtime llamacpp, or the original model."
                )
