"""A hold frees every GPU until it is lifted. Each group keeps its choice of model meanwhile."""

import time
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from hostagent.agent import results, standby
from hostagent.agent.progress import Progress
from hostagent.agent.switch.lock import Claim
from hostagent.agent.switch.operations import Operations, Request, report
from hostagent.base.text import printable
from hostagent.state.records import Maintenance, Switch


@dataclass(frozen=True)
class HoldRequest(Request):
    reason: Annotated[str, Field(max_length=200)] | None = None


def hold(operations: Operations, request: HoldRequest, actor: str, progress: Progress) -> results.Batch:
    parts, store = operations.parts, operations.parts.store
    earlier, reason = store.maintenance(), request.reason and printable(" ".join(request.reason.split()))
    # First, so that nothing starts again behind the stops.
    _announce(operations, earlier if earlier and not reason else Maintenance(time.time(), actor, reason))
    for loan in store.loans():
        store.forget_loan(loan)
    stopped = []
    for group in dict.fromkeys([*parts.host().group_names, *parts.units.running(), *store.committed()]):
        with operations.turn(f"a hold by {actor}", Claim(group, is_urgent=True), progress, wait=True):
            alive = (*parts.units.running().values(), *standby.parked(parts))
            if any(each.group == group for each in alive) or any(
                undo.group == group for undo in store.failed_undos()
            ):
                record = Switch("hold", group, None, actor, time.time())
                stopped.append(report(parts, operations.transact(record, progress, lambda: None)))
    return results.batch_of(stopped)


def resume(operations: Operations, request: Request, actor: str, progress: Progress) -> results.Batch:
    """Starts what a boot would. A group that fails doesn't keep the others down."""
    parts, started = operations.parts, []
    _announce(operations, None)
    for group in filter(parts.host().starts_at_boot, parts.store.committed()):
        with operations.turn(f"the end of a hold by {actor}", Claim(group), progress, wait=True):
            is_lent = any(loan.lender == group for loan in parts.store.loans())
            revision = parts.store.committed().get(group)
            if revision and group not in parts.units.running() and not is_lent:
                record = Switch("resume", group, revision.profile, actor, time.time(), forced=request.force)
                started.append(report(parts, operations.start_as_it_was(record, revision, progress)))
    return results.batch_of(started)


def _announce(operations: Operations, maintenance: Maintenance | None) -> None:
    """To the next boot and to the gateways."""
    operations.parts.store.set_maintenance(maintenance)
    operations.parts.units.sync()
    operations.parts.gateways.publish()
