"""A backup is a gzipped tar file. In format 1 it has a manifest, the database and the configuration."""

from dataclasses import dataclass, field

from hostagent.base.sizes import GIB, MIB

FORMAT = 1
MANIFEST, DATABASE, CONFIGURATION = "manifest.json", "state.db", "configuration"
# A larger file in the configuration's folder is a model.
MAX_FILE_BYTES = 4 * MIB
MAX_FILES, MAX_BYTES = 10_000, GIB


@dataclass(frozen=True)
class Manifest:
    """A new field needs a default."""

    format: int
    version: str = ""
    hostname: str = ""
    created_at: float = 0
    secrets: dict[str, str | None] = field(default_factory=dict, repr=False)
    """The Podman secrets that the host needs, each with its value if that was asked for."""
