"""Every call that a switch, a rollback, a stop or an upgrade makes to the outside, crossed with every fault.

The calls are found by running the code, so a new step is covered by itself. The quick tier takes the first
call of each step that changes something; `scripts/test faults` takes them all.
"""

import itertools

import pytest

from hostagent.agent.switch.steps import STEPS
from tests.faults.busy_host import OPERATIONS
from tests.injection import CHANGES, STRIKES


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
        host.restart_daemon() if fault.startswith("killed") else host.tidy()

        assert all(len(units) <= 1 for units in host.systemd.together)
        (record,) = host.parts.store.history(1)
        assert record.outcome != "failed", "a single fault left nothing serving"
        is_new = record.outcome == "done" and record.id > 2
        target = {record.profile: record.revision} if record.profile else {}
        assert host.serving() == (target if is_new else before)
        assert all(map(host.parts.servers.is_healthy, host.parts.store.committed().values()))
        assert not result or result.get("outcome") in (None, record.outcome)
        assert host.parts.gateways.door("main").hold_reason() is None
        host.assert_settled()


def strike_all(new_host, operation, numbers, calls, strikes=STRIKES):
    failures = []
    for number, (fault, cuts_power) in itertools.product(numbers, strikes):
        try:
            strike(new_host, operation, number, fault, cuts_power)
        except Exception as error:
            failures.append(f"{number} {calls[number]} {fault} {cuts_power}: {error!r}"[:250])
    print(f"{operation}: {len(numbers)} calls, {len(numbers) * len(strikes)} cases")
    assert not failures, "\n".join(failures)


def test_the_operations_reach_every_step_of_the_table(new_host):
    reached = {step for operation in OPERATIONS for step, _ in calls_of(new_host, operation)}
    # The last step has no announcement of its own, and its calls follow the commit's.
    assert {step.name for step in STEPS[:-1]} <= reached


@pytest.mark.parametrize("operation", ["failing edit"])
def test_each_step_s_first_change(new_host, operation):
    calls = calls_of(new_host, operation)
    firsts = {
        step: number
        for number, (step, name) in reversed(list(enumerate(calls)))
        if name.partition(".")[2].startswith(CHANGES)
    }
    strike_all(
        new_host, operation, sorted(firsts.values()), calls, [("hangs", False), ("killed after", True)]
    )


@pytest.mark.faults
@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_call(new_host, operation):
    calls = calls_of(new_host, operation)
    strike_all(new_host, operation, range(len(calls)), calls)
