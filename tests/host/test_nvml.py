"""Through the real pynvml binding."""

import os
import threading
import time

import pytest

from hostagent.host.nvml import Nvml, Xid
from hostagent.sizes import MIB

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


def test_a_lost_card_leaves_the_others_readable(gpus):
    gpus(L4, L4, "fail 0 15", "xid 0 79")
    nvml = Nvml(watches_errors=True)
    reading = nvml.read()
    assert (reading.lost, reading.cards[1].total_bytes) == ((0,), 22476 * MIB)
    assert (nvml.take_xids(), nvml.take_xids()) == ([Xid(0, 79)], [])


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
