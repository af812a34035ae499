"""Finds a model's files, on disk or on the hub, and reads its shape from their headers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hostagent.config.profile import ModelReference
from hostagent.findings import Failure, Finding, Refused
from hostagent.host import model_files
from hostagent.host.model_files import LocalFile
from hostagent.memory import checkpoint_shape, gguf_shape
from hostagent.memory.shape import Damaged, Readable, Shape
from hostagent.revision import Model

if TYPE_CHECKING:
    from hostagent.host.hub import Hub


def default_hub(cache: str | None = None) -> Hub:
    from hostagent.host.hub import Hub

    return Hub(cache=cache)


class Shapes:
    """Lives for one plan, so that it asks the hub about a model once, and a dead hub only once."""

    def __init__(self, hub: Callable[[], Hub] | None = default_hub) -> None:
        self._hub = hub and functools.cache(hub)
        self._outage: Finding | None = None
        self._from_hub: dict[tuple[ModelReference, str | None], Shape | Finding] = {}

    def of(self, model: Model, weight_format: str | None) -> Shape | Finding:
        """A model that can't be read is a warning, and one that no server could load an error."""
        if model.files:
            return _of_pinned(model, weight_format)
        if model.reference.is_path:
            return _attempt(lambda: _of_path(model.reference, weight_format))
        if (key := (model.reference, weight_format)) not in self._from_hub:
            self._from_hub[key] = _attempt(lambda: self._of_hub(*key))
        return self._from_hub[key]

    def hub_files(self, repository: str) -> Mapping[str, Readable]:
        assert self._hub
        return self._hub().headers(self._hub().everything(repository))

    def _of_hub(self, reference: ModelReference, weight_format: str | None) -> Shape | Finding:
        if self._hub is None:
            return Finding(
                "shape-unknown",
                f"{reference} hasn't been pulled.",
                "Fetch it with `hostagent pull`.",
                "warning",
            )
        if cached := self._hub().cached(reference, weight_format):
            return _of_pinned(cached, weight_format)
        if self._outage:
            return self._outage
        try:
            return _read(self._hub().headers(self._hub().find(reference, weight_format)), weight_format)
        except Refused as error:
            if error.findings[0].code == "hub-unreachable":
                self._outage = replace(
                    error.findings[0], message="The hub is out of reach.", severity="warning"
                )
            raise


def _of_path(reference: ModelReference, weight_format: str | None) -> Shape | Finding:
    try:
        return _of_pinned(model_files.pin(reference, weight_format), weight_format)
    except Refused:
        # Away from the host, a folder may hold only the configuration and the index.
        if weight_format == "gguf" or not (folder := Path(reference.name)).joinpath("config.json").is_file():
            raise
        descriptions = (model_files.describe(path.name, path, dated=True) for path in folder.glob("*.json"))
        return _read(
            {file.name: LocalFile(file.path, file.size_bytes) for file in descriptions}, weight_format
        )


def _of_pinned(model: Model, weight_format: str | None) -> Shape | Finding:
    return _attempt(lambda: _read_once(model, weight_format))


@functools.lru_cache(maxsize=1024)
def _read_once(model: Model, weight_format: str | None) -> Shape | Finding:
    """A read that fails raises, and so isn't remembered."""
    try:
        return _read(model_files.readable(model), weight_format)
    except Damaged as error:
        return error.findings[0]


def _read(files: Mapping[str, Readable], weight_format: str | None) -> Shape:
    return gguf_shape.read(list(files.values())) if weight_format == "gguf" else checkpoint_shape.read(files)


def _attempt(read: Callable[[], Shape | Finding]) -> Shape | Finding:
    try:
        return read()
    except Damaged as error:
        return error.findings[0]
    except Failure as error:
        return replace(error.findings[0], severity="warning")
    except OSError as error:
        return Finding(
            "model-missing", f"Can't read {error.filename}: {error.strerror}.", "Check it.", "warning"
        )
