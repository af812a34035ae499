"""What the configuration alone can tell, with no daemon, systemd or Podman."""

from dataclasses import replace
from pathlib import Path

from hostagent import quadlet, revision
from hostagent.findings import Finding, Invalid
from hostagent.locations import Locations
from hostagent.runtimes import RUNTIMES, load_configuration


def check(folder: Path) -> tuple[list[str], list[Finding]]:
    """The profiles' names, and everything wrong with the folder."""
    configuration = load_configuration(folder)
    findings = list(configuration.findings)
    for name, profile in configuration.profiles.items() if configuration.host else ():
        try:
            revision.build(name, profile, configuration.valid_host())
        except Invalid as error:
            file = next(str(path) for path in configuration.folder.iterdir() if path.stem == name)
            findings += (replace(finding, profile=name, file=file, line=1) for finding in error.findings)
    return configuration.names, findings


def render(locations: Locations, name: str) -> str:
    configuration = load_configuration(locations.config)
    unpinned = revision.build(name, configuration.profile(name), configuration.valid_host())
    neighbours = {
        other: quadlet.Neighbour(profile.group, RUNTIMES[profile.runtime].gpus(profile))
        for other, profile in configuration.profiles.items()
    }
    return quadlet.render(unpinned, neighbours, locations.state)
