"""What hostagent knows about each server. A new server is one new entry here."""

from collections.abc import Iterator
from pathlib import Path

from hostagent.config import folder
from hostagent.config.folder import Configuration, Mistake
from hostagent.config.profile import Profile
from hostagent.config.values import quoted
from hostagent.findings import suggest
from hostagent.runtimes.base import Runtime
from hostagent.runtimes.container import Container
from hostagent.runtimes.llamacpp import LlamaCpp
from hostagent.runtimes.vllm import Vllm

RUNTIMES: dict[str, Runtime] = {runtime.name: runtime for runtime in (Vllm(), LlamaCpp(), Container())}


def load_configuration(path: Path) -> Configuration:
    """The folder, with each profile also checked by its runtime."""
    return folder.load(path, _review)


def _review(profile: Profile) -> Iterator[Mistake]:
    if profile.runtime in RUNTIMES:
        yield from RUNTIMES[profile.runtime].review(profile)
    else:
        message = f"Unknown runtime {quoted(profile.runtime)}."
        yield Mistake(("runtime",), "bad-value", message, suggest(profile.runtime, RUNTIMES))
