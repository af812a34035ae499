"""A host's GPUs, as declared or as NVML reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hostagent.config.host import Host
from hostagent.findings import Finding


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    used_bytes: int | None
    profile: str | None
    """Whose unit it runs in."""
    container: str | None = None
    """Podman's ID."""
    revision: str | None = None
    """Only for a server that is set apart, of which a profile may have several."""
    is_busy: bool = False
    """Whether it has just been computing."""


@dataclass(frozen=True)
class Card:
    """None stands for what can't be read."""

    index: int
    name: str
    total_bytes: int | None
    """As CUDA sees it: without the driver's reserve."""
    uuid: str | None = None
    used_bytes: int | None = None
    processes: tuple[Process, ...] | None = None
    uncorrected_errors: int | None = None
    is_slice: bool = False
    """A MIG slice, which has its card's index and is named only by UUID."""
    problem: str | None = None
    """Why it can't be read."""
    throttling: str | None = None
    """What holds its clocks down, other than its ordinary power limit."""

    def is_named(self, gpu: str) -> bool:
        return gpu == self.uuid or (gpu == str(self.index) and not self.is_slice)

    def used_by(self, profile: str | None, revision: str | None = None) -> int | None:
        """None for a profile means every process that hostagent doesn't run."""
        own = (process for process in self.processes or () if process.profile == profile)
        sizes = [
            process.used_bytes for process in own if revision is None or process.revision in (None, revision)
        ]
        return None if self.processes is None or None in sizes else sum(size or 0 for size in sizes)

    @property
    def unattributed_bytes(self) -> int | None:
        """In use, but by no process: what an exited process hasn't given back yet."""
        sizes = [process.used_bytes for process in self.processes or ()]
        if self.used_bytes is None or self.processes is None or None in sizes:
            return None
        return max(self.used_bytes - sum(size or 0 for size in sizes), 0)


@dataclass(frozen=True)
class Disturbance:
    """What may slow a server down, through no fault of its own."""

    throttling: str | None = None
    neighbours: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reading:
    """One look through NVML."""

    cards: tuple[Card, ...] = ()
    driver: str | None = None
    problem: Finding | None = None
    """Why there are no cards."""
    lost: tuple[int, ...] = ()
    """The indexes of cards that have fallen off the bus."""

    def disturbance(self, profile: str, gpus: Sequence[str]) -> Disturbance:
        own = list(filter(None, (find(self.cards, gpu) for gpu in gpus)))
        busy = (process for card in own for process in card.processes or () if process.is_busy)
        neighbours = {process.profile or process.name for process in busy if process.profile != profile}
        throttling = next(filter(None, (card.throttling for card in own)), None)
        return Disturbance(throttling, tuple(sorted(neighbours)))

    def without(self, container: str) -> "Reading":
        """As it will be once this container has stopped."""

        def freed(card: Card) -> Card:
            if card.processes is None or card.used_bytes is None:
                return card
            gone_bytes = sum(
                process.used_bytes or 0 for process in card.processes if process.container == container
            )
            others = tuple(process for process in card.processes if process.container != container)
            return replace(card, used_bytes=max(card.used_bytes - gone_bytes, 0), processes=others)

        return replace(self, cards=tuple(map(freed, self.cards)))


def find(cards: Sequence[Card], gpu: str) -> Card | None:
    return next((card for card in cards if card.is_named(gpu)), None)


def of_host(host: Host, reading: Reading) -> list[Card]:
    """NVML wins where it answers."""
    listed = (gpu for gpu in host.gpus for _ in range(gpu.count))
    declared = [Card(index, gpu.name, gpu.memory_bytes) for index, gpu in enumerate(listed)]
    if not reading.cards:
        return declared
    return [
        replace(declared[card.index], problem=card.problem)
        if card.total_bytes is None and card.index < len(declared)
        else card
        for card in reading.cards
    ]


def smallest_bytes(cards: Sequence[Card], gpus: Sequence[str]) -> int | None:
    return min(
        (card.total_bytes for gpu in gpus if (card := find(cards, gpu)) and card.total_bytes), default=None
    )
