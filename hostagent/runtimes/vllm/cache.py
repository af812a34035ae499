"""How vLLM cuts its KV cache into blocks. Layers of different kinds draw on one pool, which takes padding."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from hostagent.memory.shape import Layer

# Except on data-centre Blackwell, sparse latent attention in FP8 keeps its scales and a 16-bit position.
SPARSE_FP8_EXTRA_BYTES = 80
LATENT_BLOCK_TOKENS = 128
# Kinds of layer whose numbers are this close are padded to the larger, rather than split by the smaller.
CLOSE_COUNTS = 1.5


class Pool(NamedTuple):
    request_bytes: float
    block_bytes: float
    """A running request holds at least one block, if the model has recurrent layers."""


class _Kind(NamedTuple):
    token_bytes: float
    state_bytes: float
    window: int | None


@dataclass(frozen=True)
class Paging:
    context: int
    block_tokens: int
    in_flight_tokens: int
    """A window's blocks are freed only after the batches that are in flight."""
    tensor_parallel: int
    value_bytes: int
    kv_value_bytes: int
    state_copies: int
    draft_tokens: int
    has_plain_sparse_cache: bool

    def pool(self, layers: Iterable[tuple[Layer, int]]) -> Pool:
        kinds, block_tokens = Counter[_Kind](), self.block_tokens
        for layer, count in layers:
            if (kind := self._kind(layer)).token_bytes or kind.state_bytes:
                kinds[kind] += count
            if layer.key_size and not layer.value_size:
                block_tokens = LATENT_BLOCK_TOKENS
        # Compressed caches have pages of many sizes, which vLLM packs with little waste.
        if len({(kind.window, bool(kind.state_bytes)) for kind in kinds}) < 2 or _is_compressed(kinds):
            return self._unpadded(kinds)
        widest, largest_state = (max(sizes) for sizes in list(zip(*kinds, strict=True))[:2])
        block_tokens = block_tokens if largest_state else self.block_tokens
        page_bytes = widest * block_tokens * max(math.ceil(largest_state / (widest * block_tokens or 1)), 1)
        fewest, most = min(kinds.values()), max(kinds.values())
        group_size = most if most < CLOSE_COUNTS * fewest else fewest
        blocks = sum(
            math.ceil(count / group_size) * self._blocks(kind, self._page_tokens(kind, page_bytes, widest))
            for kind, count in kinds.items()
        )
        return Pool(blocks * group_size * page_bytes, group_size * page_bytes if largest_state else 0)

    def _unpadded(self, kinds: Counter[_Kind]) -> Pool:
        pages = {
            kind: count * (kind.state_bytes + kind.token_bytes * self.block_tokens)
            for kind, count in kinds.items()
        }
        request_bytes = sum(size * self._blocks(kind, self.block_tokens) for kind, size in pages.items())
        return Pool(request_bytes, sum(size for kind, size in pages.items() if kind.state_bytes))

    def _kind(self, layer: Layer) -> _Kind:
        # With fewer KV heads than ranks, each rank has a copy of one.
        heads = max(layer.kv_heads // self.tensor_parallel, min(layer.kv_heads, 1))
        token_bytes = heads * (layer.key_size + layer.value_size) * self.kv_value_bytes + layer.index_bytes
        if layer.is_sparse and self.kv_value_bytes == 1 and not self.has_plain_sparse_cache:
            token_bytes += SPARSE_FP8_EXTRA_BYTES
        plain_values = layer.state_values + self.draft_tokens * layer.convolved_values - layer.float32_values
        state_bytes = (plain_values * self.value_bytes + 4 * layer.float32_values) / self.tensor_parallel
        return _Kind(token_bytes, state_bytes, layer.window)

    @staticmethod
    def _page_tokens(kind: _Kind, page_bytes: float, widest: float) -> float:
        """A narrower layer gets longer blocks if that fills the page, and padding otherwise."""
        return page_bytes / (
            kind.token_bytes if kind.token_bytes and not widest % kind.token_bytes else widest
        )

    def _blocks(self, kind: _Kind, block_tokens: float) -> int:
        if kind.state_bytes:
            return self.state_copies + self.draft_tokens
        if kind.window:
            return math.ceil(min(kind.window - 1 + self.in_flight_tokens, self.context) / block_tokens) + 1
        return math.ceil(self.context / block_tokens)


def _is_compressed(kinds: Iterable[_Kind]) -> bool:
    return any(kind.token_bytes % 1 for kind in kinds)
