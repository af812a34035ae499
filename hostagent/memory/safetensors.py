"""The size of a checkpoint's weights, from its safetensors headers, their index, or its files' sizes."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hostagent.base.sizes import MIB
from hostagent.memory.shape import Readable, damaged, refuse_lfs_pointer

# The largest real headers and indexes, of models with hundreds of experts, take under half of this.
MAX_JSON_BYTES = 128 * MIB
MAX_WEIGHT_BYTES = 2**46
INDEX = "model.safetensors.index.json"

# Layers that predict further tokens load only for speculation.
_MTP = re.compile(r"(?:^|\.)mtp(?:_layers)?\.|^model\.layers\.(\d{1,9})\.", re.ASCII)
_NOT_WEIGHTS = re.compile(r"/|^(training_args|optimizer|scheduler|scaler|rng_state)")


class Checkpoint(NamedTuple):
    total_bytes: int
    float32_bytes: int | None
    """None where only the index was read."""
    truncated_file: str | None = None
    mtp_bytes: int | None = 0
    """Apart from the total. None where the total may include some."""
    has_unloaded_table: bool = False
    """The total includes an output table that the model ties to its input's."""


def read(
    files: Mapping[str, Readable], has_tied_output: bool, layers: int | None = None
) -> Checkpoint | None:
    """Any layer past `layers` predicts further tokens."""

    def is_mtp(name: str) -> bool:
        found = _MTP.search(name)
        return bool(found and (not found[1] or (layers and int(found[1]) >= layers)))

    shards = [file for name, file in files.items() if name.endswith(".safetensors") and "/" not in name]
    # Mistral's repositories hold the same weights twice.
    shards = [
        file for file in shards if not file.name.rpartition("/")[2].startswith("consolidated")
    ] or shards
    # A request for each shard's header would take too long.
    if INDEX in files and (not shards or shards[0].is_remote):
        index = read_json(files[INDEX])
        metadata, names = index.get("metadata"), index.get("weight_map")
        total = metadata.get("total_size") if isinstance(metadata, dict) else None
        if isinstance(total, int | float) and 0 < total < MAX_WEIGHT_BYTES:
            has_no_mtp = names and isinstance(names, dict) and not any(map(is_mtp, names))
            has_copy = has_tied_output and isinstance(names, dict) and "lm_head.weight" in names
            return Checkpoint(int(total), None, None, 0 if has_no_mtp else None, has_copy)
    if not shards:
        return _pickled(files)
    total_bytes, float32_bytes, mtp_bytes, truncated_file = 0, 0, 0, None
    for shard in shards:
        for name, kind, size_bytes, is_present in _tensors(shard):
            truncated_file = truncated_file or (None if is_present else shard.name)
            if is_mtp(name):
                mtp_bytes += size_bytes
            elif not (has_tied_output and name.endswith("lm_head.weight")):
                total_bytes += size_bytes
                float32_bytes += size_bytes if kind == "F32" else 0
    return Checkpoint(total_bytes, float32_bytes, truncated_file, mtp_bytes)


def _pickled(files: Mapping[str, Readable]) -> Checkpoint | None:
    """A pickle has no header that is safe to read, and is nearly all weights. vLLM prefers .bin to .pt."""
    for suffix in (".bin", ".pt"):
        names = [name for name in files if name.endswith(suffix) and not _NOT_WEIGHTS.search(name)]
        if names:
            return Checkpoint(sum(files[name].size_bytes for name in names), None)
    return None


def read_json(file: Readable) -> dict[str, Any]:
    return _parse(file, 0, file.size_bytes)


def _tensors(file: Readable) -> Iterator[tuple[str, object, int, bool]]:
    refuse_lfs_pointer(file, start := file.read(0, 8))
    header_bytes = int.from_bytes(start, "little")
    for name, entry in _parse(file, 8, header_bytes).items():
        match entry:
            case _ if name == "__metadata__":
                pass
            case {"dtype": kind, "data_offsets": [int(begin), int(end)]} if (
                0 <= begin <= end < MAX_WEIGHT_BYTES
            ):
                yield name, kind, end - begin, 8 + header_bytes + end <= file.size_bytes
            case _:
                raise damaged(file, f"has an impossible entry for {name[:80]!r}")


def _parse(file: Readable, offset: int, length: int) -> dict[str, Any]:
    if length > MAX_JSON_BYTES:
        raise damaged(file, f"claims a header of more than {MAX_JSON_BYTES // MIB} MiB")
    if offset + length > file.size_bytes:
        raise damaged(file, "ends inside its header")
    refuse_lfs_pointer(file, content := file.read(offset, length))
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"isn't valid JSON: {str(error)[:100]}") from error
    if not isinstance(value, dict):
        raise damaged(file, "doesn't hold a JSON object")
    return value
