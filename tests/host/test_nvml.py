"""Through the real pynvml binding."""

import ctypes
import os
import threading
import time

import pytest

from hostagent.base.sizes import MIB
from hostagent.host.gpu.nvml import Nvml, Xid
from tests.standins import nvml as standin

L4 = "gpu 23034 558"


def test_the_driver_s_reserve_is_neither_total_nor_used(gpus):
    gpus(L4, L4, f"process 0 {os.getpid()} 1000", "old 1")
    new, old = Nvml().read().cards
    assert (new.total_bytes, new.used_bytes, new.used_by(None)) == (22476 * MIB, 1000 * MIB, 1000 * MIB)
    assert old.total_bytes == pytest.approx(new.total_bytes, rel=0.01)


def test_what_is_not_supported_is_unknown_and_never_zero(gpus):
    gpus(L4, "fail 0 3", "process 0 1 -1")
    (card,) = Nvml().read().cards
    assert (card.total_bytes, card.used_bytes, card.used_by(None), card.uncorrected_errors) == (None,) * 4


def test_a_lost_card_leaves_the_others_readable_and_its_xid_comes_from_the_kernel(gpus):
    gpus(L4, L4, "fail 1 15")
    logs = [
        ["usb 1-1: reset", "NVRM: Xid (PCI:0000:3C:00): 79, pid='<unknown>', GPU has fallen off the bus."],
        [],
    ]
    nvml = Nvml(kernel_lines=lambda: logs.pop(0))
    reading = nvml.read()
    assert (reading.lost, reading.cards[0].total_bytes) == ((1,), 22476 * MIB)
    assert (nvml.take_xids(), nvml.take_xids()) == ([Xid(1, 79)], [])


@pytest.mark.parametrize("fault", ["fail 1 16", "fail 1 8", "fail 1 10", "fail 1 17", "stuck 1"])
def test_one_sick_card_hides_no_other(gpus, fault):
    gpus(L4, L4, L4, fault)
    nvml = Nvml(timeout_s=1)
    for _ in range(2):
        reading = nvml.read()
        assert (reading.problem, reading.lost) == (None, ())
        assert [card.total_bytes for card in reading.cards] == [22476 * MIB, None, 22476 * MIB]
        assert [bool(card.problem) for card in reading.cards] == [False, True, False]
    gpus(L4, L4, L4)
    wait_until_closed()


@pytest.mark.parametrize("fault", ["", "fail 0 16", "fail 0 9"])
def test_nvml_is_closed_between_looks_so_that_it_blocks_no_reset(gpus, fault):
    gpus(L4, L4, fault)
    Nvml(watches_errors=True).read()
    wait_until_closed()


def wait_until_closed():
    openings = ctypes.c_int.in_dll(ctypes.CDLL(standin.library()), "openings")
    deadline = time.monotonic() + 10
    while openings.value:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("line", "code"),
    [("init 9", "nvml-unavailable"), ("init 18", "driver-mismatch"), ("hang", "nvml-unavailable")],
)
def test_it_recovers_by_itself(gpus, line, code):
    nvml = Nvml(timeout_s=0.2)
    gpus(L4, line)
    threads = threading.active_count()
    assert {nvml.read().problem.code for _ in range(20)} == {code}
    assert threading.active_count() <= threads + 2
    gpus(L4)
    for _ in range(1000):
        if cards := nvml.read().cards:
            break
        time.sleep(0.01)
    assert len(cards) == 1
