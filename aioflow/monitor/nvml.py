"""The machine's GPUs as the driver sees them, through NVML. It opens no CUDA context.

NVML numbers GPUs in its own way and ignores `CUDA_VISIBLE_DEVICES`, so match them with `find`.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

Gpu = dict[str, Any]

_WITHHELD = (1 << 64) - 1  # the driver's "not available", which the binding does not always replace


class Unavailable(Exception):
    """NVML cannot be used; the message says why."""


def list_gpus() -> tuple[list[Gpu], str | None]:
    """Every GPU, with None for a figure that NVML withholds; and why there is none, if so."""
    try:
        with _opened() as nvml:
            gpus = [_describe(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
    except Unavailable as reason:
        return [], str(reason)
    return gpus, None if gpus else "the NVIDIA driver lists no GPU"


def driver_version() -> str | None:
    with contextlib.suppress(Unavailable), _opened() as nvml:
        return _text(_ask(nvml.nvmlSystemGetDriverVersion))
    return None


def find(gpus: list[Gpu], pci_bus_id: str | None) -> Gpu | None:
    """The GPU at this PCI address. CUDA and NVML pad and capitalise addresses differently."""
    wanted = _pci_numbers(pci_bus_id)
    return next((gpu for gpu in gpus if wanted and _pci_numbers(gpu["pci_bus_id"]) == wanted), None)


@contextlib.contextmanager
def _opened() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError:
        raise Unavailable("nvidia-ml-py is not installed") from None
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            _ask(pynvml.nvmlShutdown)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise Unavailable("no NVIDIA driver is installed (no libnvidia-ml.so.1)") from None
        raise Unavailable(f"the NVIDIA driver cannot be used: {_explain(error)}") from None


def _explain(error: Any) -> str:
    return _ask(str, error) or f"NVML error {error.value}"  # the wording may need the library


def _describe(nvml: Any, index: int) -> Gpu:
    handle = _ask(nvml.nvmlDeviceGetHandleByIndex, index)

    def ask(query: Callable[..., Any], *arguments: Any) -> Any:
        return None if handle is None else _ask(query, handle, *arguments)

    # The second version leaves the driver's own reserve out of `used`, as nvidia-smi does.
    memory = ask(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2) or ask(
        nvml.nvmlDeviceGetMemoryInfo
    )
    pci, rates = ask(nvml.nvmlDeviceGetPciInfo), ask(nvml.nvmlDeviceGetUtilizationRates)
    computing = ask(nvml.nvmlDeviceGetComputeRunningProcesses)
    drawing = ask(nvml.nvmlDeviceGetGraphicsRunningProcesses)
    return {
        "index": index,
        "uuid": _text(ask(nvml.nvmlDeviceGetUUID)),
        "name": _text(ask(nvml.nvmlDeviceGetName)),
        "pci_bus_id": _text(pci and pci.busId),
        "used": _bytes(memory and memory.used),
        "total": _bytes(memory and memory.total),
        "utilization_percent": rates and rates.gpu,
        "processes": None if computing is None else _processes([*(drawing or ()), *computing]),
    }


def _processes(found: list[Any]) -> list[dict[str, Any]]:
    used = {process.pid: _bytes(process.usedGpuMemory) for process in found}  # one may do both
    return [{"pid": pid, "used": used[pid]} for pid in sorted(used, key=lambda p: -(used[p] or 0))]


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """Any one query may be unsupported, forbidden, or missing from an older driver."""
    try:
        return query(*arguments)
    except Exception:  # for a missing one, the binding's error is not an NVMLError
        return None


def _bytes(value: int | None) -> int | None:
    return None if value == _WITHHELD else value


def _text(value: str | bytes | None) -> str | None:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _pci_numbers(address: str | None) -> list[int]:
    return [int(part, 16) for part in re.findall(r"[0-9a-fA-F]+", address or "")]
