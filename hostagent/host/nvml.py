"""The GPUs, through NVML. A call may hang for good, so each look runs in a thread that can be left behind."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pynvml

from hostagent.findings import Finding
from hostagent.memory.cards import Card, Process, Reading

TIMEOUT_S = 5
# For drivers that count their own reserve as used, and don't say how large it is.
TYPICAL_RESERVE = 0.02

T = TypeVar("T")


class Xid(NamedTuple):
    """An error that the driver reported."""

    gpu: int
    number: int


class Nvml:
    def __init__(self, timeout_s: float = TIMEOUT_S, watches_errors: bool = False) -> None:
        self._timeout_s, self._watches_errors = timeout_s, watches_errors
        self._lock = threading.Lock()
        self._look: Future[Reading] | None = None
        self._is_hanging = False
        self._is_open = False
        self._events: Any = None
        self._xids: list[Xid] = []

    def read(self) -> Reading:
        with self._lock:
            if self._look is None or self._look.done():
                self._look, self._is_hanging = Future(), False
                threading.Thread(target=self._run, args=(self._look,), daemon=True).start()
            look = self._look
        try:
            # Only the first caller waits for a call that hangs.
            return look.result(0 if self._is_hanging else self._timeout_s)
        except TimeoutError:
            self._is_hanging = True
            return _unknown("nvml-unavailable", "NVML doesn't answer.", "Look for Xid errors: journalctl -k")

    def take_xids(self) -> list[Xid]:
        """Those since the last call."""
        taken, self._xids = self._xids, []
        return taken

    def _run(self, look: Future[Reading]) -> None:
        try:
            look.set_result(self._read())
        except pynvml.NVMLError as error:
            self._close()
            look.set_result(_failure(error))
        except Exception as error:
            look.set_exception(error)

    def _read(self) -> Reading:
        if not self._is_open:
            pynvml.nvmlInit()
            self._is_open = True
            self._events = self._listen() if self._watches_errors else None
        cards: list[Card] = []
        lost = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                device = pynvml.nvmlDeviceGetHandleByIndex(index)
                cards += [_card(index, device), *(_card(index, it, is_slice=True) for it in _slices(device))]
            except pynvml.NVMLError as error:
                if error.value not in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN):
                    raise
                cards.append(Card(index, "unreadable", None))
                lost.append(index)
        self._collect_xids()
        return Reading(tuple(cards), pynvml.nvmlSystemGetDriverVersion(), lost=tuple(lost))

    def _listen(self) -> Any:
        events = _if_supported(pynvml.nvmlEventSetCreate)
        for index in range(pynvml.nvmlDeviceGetCount()) if events else ():
            with contextlib.suppress(pynvml.NVMLError):
                device = pynvml.nvmlDeviceGetHandleByIndex(index)
                pynvml.nvmlDeviceRegisterEvents(device, pynvml.nvmlEventTypeXidCriticalError, events)
        return events

    def _collect_xids(self) -> None:
        # It ends with a timeout when there are no more.
        with contextlib.suppress(pynvml.NVMLError):
            while self._events and len(self._xids) < 100:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
                self._xids.append(Xid(pynvml.nvmlDeviceGetIndex(event.device), event.eventData))

    def _close(self) -> None:
        """The next look starts afresh, which is how a reloaded driver is found."""
        if self._events:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(self._events)
        if self._is_open:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
        self._is_open, self._events = False, None


def _card(index: int, device: Any, is_slice: bool = False) -> Card:
    total_bytes, used_bytes = _memory(device)
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    return Card(
        index=index,
        name=_if_supported(pynvml.nvmlDeviceGetName, device) or "GPU",
        total_bytes=total_bytes,
        uuid=_if_supported(pynvml.nvmlDeviceGetUUID, device),
        used_bytes=used_bytes,
        processes=_processes(device),
        uncorrected_errors=_if_supported(pynvml.nvmlDeviceGetTotalEccErrors, device, *uncorrected),
        is_slice=is_slice,
    )


def _memory(device: Any) -> tuple[int | None, int | None]:
    """The total and the used bytes, both without the driver's reserve."""
    if memory := _if_supported(pynvml.nvmlDeviceGetMemoryInfo, device, pynvml.nvmlMemory_v2):
        total_bytes = memory.total - memory.reserved
    elif memory := _if_supported(pynvml.nvmlDeviceGetMemoryInfo, device):
        total_bytes = max(round(memory.total * (1 - TYPICAL_RESERVE)), memory.free)
    else:
        return None, None
    return total_bytes, max(total_bytes - memory.free, 0)


def _processes(device: Any) -> tuple[Process, ...] | None:
    if (computing := _if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, device)) is None:
        return None
    drawing = _if_supported(pynvml.nvmlDeviceGetGraphicsRunningProcesses, device) or []
    # A process that does both is listed twice, with the same memory.
    used_by_pid = {process.pid: process.usedGpuMemory for process in (*drawing, *computing)}
    return tuple(_process(pid, used_bytes) for pid, used_bytes in used_by_pid.items())


def _process(pid: int, used_bytes: int | None) -> Process:
    """By cgroup, since a server's workers are its children."""
    try:
        name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
        cgroup = Path(f"/proc/{pid}/cgroup").read_text(errors="replace")
    except OSError:
        return Process(pid, "a process that can't be seen", used_bytes, None)
    unit = re.search(r"/model@([^/]+)\.service(/|$)", cgroup, re.MULTILINE)
    container = re.search(r"/libpod-(?:payload-)?([0-9a-f]{64})", cgroup)
    return Process(pid, name, used_bytes, unit[1] if unit else None, container[1] if container else None)


def _slices(device: Any) -> Iterator[Any]:
    mode = _if_supported(pynvml.nvmlDeviceGetMigMode, device)
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device)) if mode and mode[0] else ():
        if found := _if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, device, index):
            yield found


def _if_supported(call: Callable[..., T], *arguments: object) -> T | None:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        unsupported = (
            pynvml.NVML_ERROR_NOT_SUPPORTED,
            pynvml.NVML_ERROR_NO_PERMISSION,
            pynvml.NVML_ERROR_NOT_FOUND,
            pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            pynvml.NVML_ERROR_INVALID_ARGUMENT,
            pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
            pynvml.NVML_ERROR_INSUFFICIENT_SIZE,
        )
        if error.value in unsupported:
            return None
        raise


def _failure(error: Any) -> Reading:
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        message = (
            "The NVIDIA libraries don't match the loaded driver. Running models go on, "
            "but a new start may fail."
        )
        return _unknown("driver-mismatch", message, "Reboot, to load the updated driver.")
    return _unknown(
        "nvml-unavailable", f"NVML can't be read: {error}.", "Check the driver with `nvidia-smi`."
    )


def _unknown(code: str, message: str, fix: str) -> Reading:
    return Reading(problem=Finding(code, f"{message} GPU memory is unknown.", fix, "warning"))
