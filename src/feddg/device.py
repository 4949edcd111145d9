"""Device and precision: CUDA when present, bf16 only where the hardware has it."""

import ctypes
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from numpy.typing import ArrayLike

from feddg.errors import FedDGError

Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True)
class Device:
    where: torch.device
    precision: Literal["fp32", "bf16"]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.where.type, torch.bfloat16, enabled=self.precision == "bf16")

    def describe(self) -> dict[str, Any]:
        name = torch.cuda.get_device_name(self.where) if self.where.type == "cuda" else _processor_name()
        return {"device": name, "threads": torch.get_num_threads(), "precision": self.precision}


def full_precision(tensor: torch.Tensor) -> torch.autocast:
    """Leave bf16 for a block of losses or statistics, on the device of `tensor`."""
    return torch.autocast(tensor.device.type, enabled=False)


def upload(values: ArrayLike, where: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """From the host. A plain copy to a GPU would wait for all the work queued on it; a pinned one does not."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(where, non_blocking=True) if where.type == "cuda" else tensor.to(where)


def has_room(where: torch.device, size: int) -> bool:
    """Whether a GPU can keep this many bytes, and leave most of its memory to training and to other runs."""
    return where.type == "cuda" and size < torch.cuda.mem_get_info(where)[0] / 8


def has_bf16(where: torch.device) -> bool:
    """Ask the hardware: torch also accepts bf16 without it, and is then hundreds of times slower."""
    if where.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def select_device(precision: Precision = "auto") -> Device:
    where = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if precision == "bf16" and not has_bf16(where):
        raise FedDGError("precision is bf16, which this hardware lacks: use auto or fp32")
    if where.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        # That mode would also fill every new tensor with NaN, which costs a kernel each and changes no result.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.allow_tf32 = False
    return Device(where, "bf16" if precision != "fp32" and has_bf16(where) else "fp32")


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it maps and zeroes them anew for each activation."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 28)


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
