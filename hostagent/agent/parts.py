"""What the daemon works with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hostagent.config.folder import Configuration
from hostagent.runtimes import load_configuration

if TYPE_CHECKING:
    from hostagent.agent.units import Units
    from hostagent.host.journal import Journal
    from hostagent.host.podman import Podman
    from hostagent.host.server import Servers
    from hostagent.host.systemd import Systemd
    from hostagent.locations import Locations
    from hostagent.store import Store


@dataclass(frozen=True)
class Parts:
    locations: Locations
    store: Store
    systemd: Systemd
    podman: Podman
    journal: Journal
    servers: Servers
    units: Units
    cdi_folders: Sequence[Path]

    def configuration(self) -> Configuration:
        return load_configuration(self.locations.config)
