"""Every call that a switch, a rollback, a stop or an upgrade makes to the outside, crossed with every fault.

The calls are found by running the code, so a new step is covered by itself. The quick tier takes the first
call of each step that changes something; `scripts/test faults` takes them all.
"""

import contextlib
import fcntl
import inspect
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from hostagent.agent.api import status
from hostagent.agent.progress import Progress
from hostagent.agent.switch import transaction as switch
from hostagent.agent.switch.operations import SwitchRequest
from hostagent.agent.upgrade.operations import UpgradeRequest, Upgrades
from hostagent.findings import Failure
from tests import samples
from tests.injection import CHANGES, STRIKES, Killed
from tests.simulated_host import SimulatedHost

IMAGE = "docker.io/org/server:nightly"
SERVER = {"runtime": "container", "image": IMAGE, "gpus": [0]}
OPERATIONS = {
    "switch": lambda it: (it.operations.switch, SwitchRequest("b")),
    "edit": lambda it: it.write_own(a={"args": ["--new"]}) or (it.operations.switch, SwitchRequest("a")),
    "failing switch": lambda it: (
        it.write_own(b={"args": ["--die"]}) or (it.operations.switch, SwitchRequest("b"))
    ),
    "failing edit": lambda it: (
        it.write_own(a={"args": ["--mute"]}) or (it.operations.switch, SwitchRequest("a"))
    ),
    "rollback": lambda it: (it.operations.rollback, SwitchRequest()),
    "stop": lambda it: (it.operations.stop, SwitchRequest()),
    "upgrade": lambda it: (
        it.podman.registry.update({IMAGE: "3" * 64}) or (Upgrades(it.operations).upgrade, UpgradeRequest())
    ),
}


class BusyHost(SimulatedHost):
    """Serves `a` on a GPU behind a gateway, after `b`. A request is running, and a neighbour is starting."""

    def __init__(self, injector, monkeypatch):
        super().__init__(injector)
        self.injector, self.podman.registry[IMAGE] = injector, "2" * 64
        cdi = {"kind": "nvidia.com/gpu", "devices": [{"name": "0"}]}
        (self.locations.runtime / "cdi.json").write_text(json.dumps(cdi))
        samples.write(self.folder, host={"port": self.port, "gateway": True})
        self.write_own(a={}, b={})
        for name in "ba":
            assert self.ask("switch", name)["outcome"] == "done"
        neighbours = iter([["c"]])
        monkeypatch.setattr(switch, "starting_neighbours", lambda *_: next(neighbours, []))
        monkeypatch.setattr(switch.page_cache, "cold_pieces", lambda _: [(str(self.model), 0, 1)])

    def write_own(self, **profiles):
        samples.write(self.folder, **{name: {**SERVER, **it} for name, it in profiles.items()})

    def attempt(self, operation, number=None, fault=None):
        """The result, or None if the daemon was killed or refused at once."""
        action, request = OPERATIONS[operation](self)
        with self.parts.gateways.door("main").busy_file.open() as running_request:
            fcntl.flock(running_request, fcntl.LOCK_SH)

            def on_event(event):
                self.injector.note(event)
                if event.get("step") in ("baseline", "drain", "undo"):
                    fcntl.flock(running_request, fcntl.LOCK_UN)

            def while_hanging():
                with ThreadPoolExecutor() as other_client:
                    assert other_client.submit(status.status, self.parts).result(10)["groups"]
                progress.cancel()

            progress = Progress(on_event)
            self.injector.arm(number, fault, while_hanging)
            try:
                with contextlib.suppress(Killed, Failure):
                    return action(request, "tester", progress)
            finally:
                self.injector.disarm()


@pytest.fixture
def new_host(fresh_folders, injector, gpus, monkeypatch):
    gpus("gpu 24500 500")

    def make():
        fresh_folders()
        return contextlib.closing(BusyHost(injector, monkeypatch))

    return make


def calls_of(new_host, operation):
    with new_host() as host:
        host.attempt(operation)
        return host.injector.calls


def strike(new_host, operation, number, fault, cuts_power):
    with new_host() as host:
        before = host.serving()
        result = host.attempt(operation, number, fault)
        if cuts_power:
            host.systemd.reboot()
        if fault.startswith("killed"):
            host.restart_daemon()
        else:
            host.operations.recover()
            host.tidy()

        assert all(len(units) <= 1 for units in host.systemd.together)
        (record,) = host.parts.store.history(1)
        if record.outcome == "failed":
            # Only a second fault, on top of the broken profile, may leave nothing serving; and it is said.
            assert operation.startswith("failing") and fault in ("fails", "hangs")
            assert "rollback-failed" in samples.codes(record.findings)
            host.systemd.reboot()
        is_new = record.outcome == "done" and record.id > 2
        target = {record.profile: record.revision} if record.profile else {}
        assert host.serving() == (target if is_new else before)
        assert all(map(host.parts.servers.is_healthy, host.parts.store.committed().values()))
        assert not result or result.get("outcome") in (None, record.outcome)
        assert host.parts.gateways.door("main").hold_reason() is None
        host.assert_settled()


def strike_all(new_host, operation, numbers, calls):
    failures = []
    for number, (fault, cuts_power) in itertools.product(numbers, STRIKES):
        try:
            strike(new_host, operation, number, fault, cuts_power)
        except Exception as error:
            failures.append(f"{number} {calls[number]} {fault} {cuts_power}: {error!r}"[:250])
    print(f"{operation}: {len(numbers)} calls, {len(numbers) * len(STRIKES)} cases")
    assert not failures, "\n".join(failures)


def test_the_operations_reach_every_step_in_the_transaction_s_source(new_host):
    in_source = set(re.findall(r'step\(\s*"(\w+)"', inspect.getsource(switch)))
    reached = {step for operation in OPERATIONS for step, _ in calls_of(new_host, operation)}
    assert len(in_source) > 8 and in_source <= reached


@pytest.mark.parametrize("operation", ["failing edit"])
def test_each_step_s_first_change(new_host, operation):
    calls = calls_of(new_host, operation)
    firsts = {
        step: number
        for number, (step, name) in reversed(list(enumerate(calls)))
        if name.partition(".")[2].startswith(CHANGES)
    }
    strike_all(new_host, operation, sorted(firsts.values()), calls)


@pytest.mark.faults
@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_call(new_host, operation):
    calls = calls_of(new_host, operation)
    strike_all(new_host, operation, range(len(calls)), calls)
