"""`llama-server`'s memory rules."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hostagent.findings import Finding
from hostagent.memory.needs import (
    UNFAMILIAR_RANGE,
    Figure,
    Measurement,
    Need,
    Remedy,
    Sizing,
    cuda_context_bytes,
)
from hostagent.memory.shape import Layer, Shape
from hostagent.runtimes.base import Workload
from hostagent.runtimes.flags import Flags
from hostagent.runtimes.llamacpp.arguments import ALL_LAYERS, CACHE_TYPE_BYTES, DRAFT_LAYER_FLAGS, KEY_FLAGS

CELL_PADDING = 256
AUTOMATIC_SLOTS = 4
# These move memory in ways that aren't modelled.
UNMODELLED_FLAGS = ("--override-tensor", "-ot", "--override-kv", "--device", "-dev", "--rpc")


@dataclass(frozen=True, kw_only=True)
class LlamaSizing(Sizing):
    shapes: tuple[Shape, ...]
    """The model and then the draft. Empty where they aren't known."""
    slots: int = 1
    shares_cache: bool = False
    key_bytes: float = 2
    value_bytes: float = 2
    gpu_layers: int = ALL_LAYERS
    draft_gpu_layers: int = ALL_LAYERS
    cpu_expert_layers: int = 0
    split: tuple[float, ...] = ()
    batch_tokens: int = 512
    has_flash_attention: bool = True
    keeps_full_windows: bool = False
    keeps_cache_in_ram: bool = False

    def needs(self, totals: Sequence[int]) -> list[Need] | None:
        if not self.shapes or self.context is None or any(shape.gap for shape in self.shapes):
            return None
        target, *drafts = self.shapes
        needs = self._needs(target, totals)
        as_draft = replace(
            self, gpu_layers=self.draft_gpu_layers, key_bytes=2, value_bytes=2, cpu_expert_layers=0
        )
        for shape in drafts:
            for place, draft in enumerate(as_draft._needs(shape, totals)):
                needs[place] = replace(needs[place], draft=draft.total)
        for place, total in enumerate(totals):
            context = Figure.estimated(cuda_context_bytes(total), 0.5, 0.8)
            needs[place] = replace(needs[place], overhead=needs[place].overhead + context)
        return needs

    @property
    def layer_count(self) -> int:
        return len(self.shapes[0].layers) if self.shapes else 0

    def certain_bytes(self, gpu_count: int) -> int:
        if not (self.shapes and (weights := self.shapes[0].weights)):
            return 0
        indexes = list(range(len(weights.layer_bytes)))[
            max(len(weights.layer_bytes) + 1 - self.gpu_layers, 0) :
        ]
        offloaded = self._weights(self.shapes[0], indexes, has_output=False, is_gpu=True)
        return offloaded.low_bytes // gpu_count if offloaded else 0

    def with_measurement(
        self, need: Need, total_bytes: int, peak_bytes: int | None, seen: Measurement
    ) -> Need:
        # The log's figures are the largest GPU's, with the draft's included.
        if len(seen.peak_bytes) <= 1 and len(self.shapes) == 1 and seen.weights_bytes and seen.kv_bytes:
            need = replace(
                need,
                weights=Figure.exact(seen.weights_bytes, "measured"),
                kv=Figure.exact(seen.kv_bytes, "measured"),
            )
        if peak_bytes is None:
            return need
        parts = {
            name: Figure.exact(amount.bytes, amount.source)
            for name in ("weights", "kv", "draft")
            if (amount := getattr(need, name))
        }
        rest = max(peak_bytes - sum(part.bytes for part in parts.values()), 0)
        return Need(
            parts.get("weights"),
            parts["kv"],
            need.request_kv_bytes,
            Figure.exact(rest, "measured"),
            parts["draft"],
        )

    def remedies(self, gpu_count: int) -> Iterator[list[Remedy]]:
        size = CACHE_TYPE_BYTES["q8_0"]
        yield [
            Remedy("set kv_cache_dtype to q8_0", replace(self, key_bytes=size, value_bytes=size), gpu_count)
        ]
        yield [Remedy("set slots to 1", replace(self, slots=1), gpu_count)]
        yield [
            Remedy(f"list {count} gpus", replace(self, split=()), count) for count in range(gpu_count + 1, 9)
        ]
        fewer = range(min(len(self.shapes[0].layers), self.gpu_layers) if self.shapes else 0, 0, -1)
        yield [
            Remedy(f"set gpu_layers to {choice} (slower)", replace(self, gpu_layers=choice), gpu_count)
            for choice in fewer
        ]

    def problems(self, totals: Sequence[int]) -> Iterator[Finding]:
        if self.value_bytes < 2 and not self.has_flash_attention:
            message = "llama-server can't keep a quantised cache of values without flash attention."
            yield Finding("bad-value", message, "Remove kv_cache_dtype, or attention_backend.")

    def _needs(self, shape: Shape, totals: Sequence[int]) -> list[Need]:
        *places, output_place = self._places(shape, totals)
        cache_bytes = {layer: self._cache_bytes(layer) for layer, _ in shape.distinct_layers}
        needs = []
        for place in range(max(len(totals), 1)):
            indexes = [index for index, own in enumerate(places) if own == place]
            has_cache = not (totals and self.keeps_cache_in_ram)
            kv = sum(cache_bytes[shape.layers[index]] for index in indexes) if has_cache else 0
            needs.append(
                Need(
                    weights=self._weights(shape, indexes, output_place == place, is_gpu=bool(totals)),
                    kv=Figure.estimated(kv, *((0.005,) if shape.is_familiar else UNFAMILIAR_RANGE)),
                    request_kv_bytes=round(kv / (1 if self.shares_cache else self.slots)),
                    overhead=self._compute_buffer(shape, output_place == place),
                )
            )
        return needs

    def _places(self, shape: Shape, totals: Sequence[int]) -> list[int | None]:
        """The GPU of each layer, and last of the output. The last layers go to the GPUs, in proportion."""
        count = len(shape.layers) + 1
        if not totals:
            return [0] * count
        offloaded = min(self.gpu_layers, count)
        shares = (
            self.split[: len(totals)] if sum(self.split[: len(totals)]) else [total or 1 for total in totals]
        )
        bounds = [bound / sum(shares) for bound in itertools.accumulate(shares)]
        return [
            *[None] * (count - offloaded),
            *(bisect.bisect(bounds, index / offloaded) for index in range(offloaded)),
        ]

    def _weights(self, shape: Shape, indexes: list[int], has_output: bool, is_gpu: bool) -> Figure | None:
        if (weights := shape.weights) is None:
            return None
        if not is_gpu:
            return Figure.estimated(weights.total_bytes, 0.01)
        size = sum(weights.layer_bytes[index] for index in indexes)
        size -= sum(weights.expert_bytes[index] for index in indexes if index < self.cpu_expert_layers)
        if has_output:
            # The table of input tokens stays in RAM; a tied output is a copy of it.
            outside_layers = weights.total_bytes - sum(weights.layer_bytes)
            size += outside_layers - (weights.embedding_bytes if weights.output_bytes else 0)
        return Figure.estimated(size, 0.01)

    def _cache_bytes(self, layer: Layer) -> float:
        assert self.context
        cells = _padded(self.context)
        if layer.window and not self.keeps_full_windows:
            cells = _padded(
                min(cells, layer.window * (self.slots if self.shares_cache else 1) + self.batch_tokens)
            )
        cell_bytes = layer.kv_heads * (layer.key_size * self.key_bytes + layer.value_size * self.value_bytes)
        return (
            cells * cell_bytes * (1 if self.shares_cache else self.slots)
            + 4 * layer.state_values * self.slots
        )

    def _compute_buffer(self, shape: Shape, has_output: bool) -> Figure:
        """One batch's largest step: its logits, its feed-forward, or without flash attention its scores."""
        cells = _padded(self.context or 0)
        logits = (shape.vocabulary if has_output else 0) + 2 * shape.width
        has_attention = any(layer.kv_heads for layer, _ in shape.distinct_layers)
        attention = has_attention * cells * (1.5 if self.has_flash_attention else shape.heads + 1)
        values = max(logits, 3 * shape.feed_forward + 4 * shape.width + attention)
        return Figure.estimated(4 * min(self.batch_tokens, cells) * values, 0.3, 0.6)


def sizing(workload: Workload) -> LlamaSizing:
    """Read from the final arguments and variables, so that flags in `args` count like keys."""
    flags = Flags(workload.args)

    def text(*names: str) -> str | None:
        return flags.value(*names) or next(
            (workload.env[name] for name in names if name in workload.env), None
        )

    def number(default: int, *names: str) -> int:
        return int(value) if re.fullmatch(r"\d{1,9}", value := text(*names) or "", re.ASCII) else default

    cache_types = [
        CACHE_TYPE_BYTES.get(
            text(f"--cache-type-{part}", f"-ct{part}", f"LLAMA_ARG_CACHE_TYPE_{part.upper()}") or "f16"
        )
        for part in "kv"
    ]
    is_modelled = (
        None not in cache_types
        and not flags.find(*UNMODELLED_FLAGS)
        and text("--split-mode", "-sm") in (None, "layer")
    )
    shapes = tuple(workload.shapes) if is_modelled else ()
    trained_context = shapes[0].trained_context if shapes else None
    slots = number(0, *KEY_FLAGS["slots"])
    shares_cache = not slots or bool(flags.find("--kv-unified", "-kvu"))
    cells = number(0, *KEY_FLAGS["context"]) or trained_context
    return LlamaSizing(
        context=cells and max(cells // (1 if shares_cache else slots), 1),
        trained_context=trained_context,
        declared=workload.declared,
        shapes=shapes,
        slots=slots or AUTOMATIC_SLOTS,
        shares_cache=shares_cache,
        key_bytes=cache_types[0] or 2,
        value_bytes=cache_types[1] or 2,
        gpu_layers=number(ALL_LAYERS, *KEY_FLAGS["gpu_layers"]),
        draft_gpu_layers=number(ALL_LAYERS, *DRAFT_LAYER_FLAGS),
        cpu_expert_layers=ALL_LAYERS
        if flags.find("--cpu-moe", "-cmoe")
        else number(0, "--n-cpu-moe", "-ncmoe"),
        split=tuple(
            map(float, re.findall(r"\d{1,9}(?:\.\d{1,9})?", text("--tensor-split", "-ts") or "", re.ASCII))
        ),
        batch_tokens=min(number(512, "--ubatch-size", "-ub"), number(2048, "--batch-size", "-b")) or 512,
        has_flash_attention=text(*KEY_FLAGS["attention_backend"]) not in ("off", "0", "false"),
        keeps_full_windows=bool(flags.find("--swa-full")),
        keeps_cache_in_ram=bool(flags.find("--no-kv-offload", "-nkvo")),
    )


def _padded(cells: int) -> int:
    return math.ceil(cells / CELL_PADDING) * CELL_PADDING
