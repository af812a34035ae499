"""What a client can ask the daemon to change."""

import difflib
import time
from dataclasses import asdict, dataclass
from typing import Any

from hostagent.agent.gateway_control.hold import Hold
from hostagent.agent.parts import Parts
from hostagent.agent.progress import Progress
from hostagent.agent.switch import preflight, takeover
from hostagent.agent.switch.lock import HostLock
from hostagent.agent.switch.resolve import Resolver, require_intact
from hostagent.agent.switch.transaction import Resolve, Transaction, Trial
from hostagent.base.codec import Strict
from hostagent.config.host import MAIN_GROUP, require_group
from hostagent.exits import Exit
from hostagent.findings import Failure, Finding, Invalid, Refused
from hostagent.revision import Revision
from hostagent.state.records import Displaced, Outcome, Switch

Result = dict[str, Any]

EXIT_CODES: dict[Outcome | None, Exit | None] = {
    None: None,
    "done": Exit.DONE,
    "unchanged": Exit.DONE,
    "measured": Exit.DONE,
    "refused": Exit.REFUSED,
    "cancelled": Exit.REFUSED,
    "rolled-back": Exit.ROLLED_BACK,
    "failed": Exit.FAILED,
}


@dataclass(frozen=True)
class Request(Strict):
    """Names only: whoever can write a profile can run a container, and a client can't write one."""

    profile: str | None = None
    group: str | None = None
    wait: bool = False
    dry_run: bool = False
    force: bool = False


@dataclass(frozen=True)
class SwitchRequest(Request):
    take_over: bool = False


class Operations:
    def __init__(self, parts: Parts, lock: HostLock) -> None:
        self.parts, self.lock = parts, lock
        self.under_way: dict[str, Progress] = {}
        """By the key that cancels each."""

    def switch(self, request: SwitchRequest, actor: str, progress: Progress) -> Result:
        name = request.profile or self.parts.configuration().default(request.group or MAIN_GROUP)
        if request.dry_run:
            return self._dry_run(name, request)
        self.parts.configuration().profile(name)
        with self.lock.held(f"a switch to {name} by {actor}", progress, request.wait):
            # Read again: the file may have changed during the wait.
            configuration = self.parts.configuration()
            resolver, group = Resolver(self.parts, configuration, name), configuration.profile(name).group
            if request.group not in (None, group):
                raise Invalid.of(
                    "unknown-profile", f"{name} belongs to the group {group}.", "Leave out --group."
                )

            displaced = self._to_take_over(request, group)

            def resolve() -> Revision:
                progress.step("resolve", f"Resolving {name}")
                known = resolver.local()
                if not known.is_pinned:
                    # Better refused before a long download than after it.
                    preflight.check(
                        self.parts, known, self.parts.units.running().get(group), request.force, displaced
                    )
                return resolver.fetch(known, progress)

            return self._transact(
                Switch("switch", group, name, actor, time.time(), forced=request.force, displaced=displaced),
                progress,
                resolve,
            )

    def rollback(self, request: Request, actor: str, progress: Progress) -> Result:
        group = self._group(request)
        with self.lock.held(f"a rollback by {actor}", progress, request.wait):
            current = self.parts.units.running().get(group) or self.parts.store.committed().get(group)
            if (target := self.parts.store.committed_before(group, current)) is None:
                message = f"The group {group} has no earlier revision."
                raise Refused.of("nothing-to-roll-back-to", message, "Use `hostagent switch`.")

            def resolve() -> Revision:
                require_intact(self.parts, target)
                return target

            return self._transact(
                Switch("rollback", group, target.profile, actor, time.time(), forced=request.force),
                progress,
                resolve,
            )

    def stop(self, request: Request, actor: str, progress: Progress) -> Result:
        with self.lock.held(f"a stop by {actor}", progress, request.wait):
            return self._transact(
                Switch("stop", self._group(request), None, actor, time.time()), progress, lambda: None
            )

    def pull(self, request: Request, actor: str, progress: Progress) -> Result:
        configuration = self.parts.configuration()
        name = request.profile or configuration.default(request.group or MAIN_GROUP)
        resolver = Resolver(self.parts, configuration, name)
        # Without the lock, so that a long download never holds up a rollback.
        revision = resolver.fetch(resolver.local(), progress, refresh_image=True, refresh_models=True)
        findings = []
        with self.lock.held(None, progress, wait=True):
            in_use = [*self.parts.units.running().values(), *self.parts.store.committed().values()]
            if all(it.profile != name for it in in_use):
                self.parts.store.set_unit(revision)
                self.parts.units.sync()
                self.parts.units.reload()
                self.parts.gateways.settle()
            elif revision not in in_use:
                message = f"{name} keeps the revision that it has."
                findings.append(
                    Finding("revision-pending", message, f"hostagent switch {name}", "info", name)
                )
        return {**describe(revision), "findings": [asdict(it) for it in findings], "exit_code": Exit.DONE}

    def recover(self) -> None:
        """The caller holds the lock."""
        for record in self.parts.store.in_flight():
            self.under_way[key := f"recovery{record.id}"] = progress = Progress()
            with self._hold_for(record) as hold:
                Transaction(self.parts, record, progress, hold).recover()
            del self.under_way[key]

    def transact(
        self,
        record: Switch,
        progress: Progress,
        resolve: Resolve,
        trial: Trial | None = None,
        hold: Hold | None = None,
    ) -> Switch:
        """The caller holds the lock, and may have a hold on the gateway already."""
        # A switch whose end couldn't be recorded must not be recovered after this one, over its result.
        self.recover()
        try:
            record = self.parts.store.begin(record)
        except Failure as error:
            raise Refused(*error.findings) from error
        progress.emit("begun", switch=record.id)
        with hold or self._hold_for(record) as hold:
            return Transaction(self.parts, record, progress, hold).run(resolve, trial)

    def _hold_for(self, record: Switch) -> Hold:
        reason = {"upgrade": "an upgrade's trial", "trial": "a benchmark's trial"}.get(
            record.kind, "a switch"
        )
        return self.parts.gateways.hold(record.group, reason)

    def _transact(self, record: Switch, progress: Progress, resolve: Resolve) -> Result:
        return report(self.parts, self.transact(record, progress, resolve))

    def _to_take_over(self, request: SwitchRequest, group: str) -> Displaced | None:
        if not request.take_over:
            return None
        return takeover.find(self.parts, *self.parts.host().address_of(group), request.force)

    def _dry_run(self, name: str, request: SwitchRequest) -> Result:
        configuration, units = self.parts.configuration(), self.parts.units
        target = Resolver(self.parts, configuration, name).local()
        outgoing = units.running().get(target.group)
        findings = preflight.check(
            self.parts, target, outgoing, request.force, self._to_take_over(request, target.group)
        )
        before, after = units.installed_text(name), units.render(target, configuration)
        missing = [str(model.reference) for model in target.models if not model.files]
        return {
            **describe(target),
            "previous_profile": outgoing and outgoing.profile,
            "changes": not (target == outgoing == self.parts.store.committed().get(target.group)),
            "to_fetch": [*([] if target.image.id else [target.image.reference]), *missing],
            "unit_diff": "".join(
                difflib.unified_diff(before.splitlines(True), after.splitlines(True), "installed", "new", n=0)
            ),
            "findings": [asdict(finding) for finding in findings],
            "exit_code": Exit.DONE,
        }

    def _group(self, request: Request) -> str:
        """Works from the store, so that a broken configuration can't block a stop or a rollback."""
        configuration, pulled = self.parts.configuration(), self.parts.store.units()
        if request.profile:
            running = {
                it.profile: group
                for group, it in (
                    *self.parts.store.committed().items(),
                    *self.parts.units.running().items(),
                )
            }
            if request.profile in running:
                return running[request.profile]
            if request.profile not in pulled:
                configuration.profile(request.profile)
            raise Refused.of("not-running", f"{request.profile} isn't running.", "See `hostagent status`.")
        declared = configuration.host.group_names if configuration.host else [MAIN_GROUP]
        known = {*declared, *(revision.group for revision in pulled.values())}
        require_group(group := request.group or MAIN_GROUP, known)
        return group


def report(parts: Parts, switch: Switch) -> Result:
    serving = {"done": switch.revision, "unchanged": switch.revision, "rolled-back": switch.previous_revision}
    revision = parts.store.find_revision(serving.get(switch.outcome or ""))
    return {
        **asdict(switch),
        "url": revision and parts.gateways.url(revision),
        "exit_code": EXIT_CODES[switch.outcome],
    }


def describe(revision: Revision) -> Result:
    return {
        "profile": revision.profile,
        "group": revision.group,
        "revision": revision.id if revision.is_pinned else None,
        "image": revision.image.exact_name,
        "version": revision.image.release.version,
        "models": [
            {"name": str(model.reference), "repository": model.repository, "commit": model.commit}
            for model in revision.models
        ],
    }
