"""Finds NVIDIA GPUs without TensorFlow, and says why TensorFlow cannot use them."""

import contextlib
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


class Hardware(NamedTuple):
    names: list[str]
    driver_fault: str = ""


def find_gpus(pci_devices: Path = _PCI_DEVICES) -> Hardware:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20)
        if done.returncode == 0:
            return Hardware([line.replace(", ", ", driver ") for line in done.stdout.splitlines()])
        fault = f"nvidia-smi says: {(done.stdout + done.stderr).strip()[:300]}"
    except (OSError, subprocess.TimeoutExpired):
        fault = "nvidia-smi is missing or does not answer"
    names = []
    for device in sorted(pci_devices.glob("*")):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS):
                names.append(f"NVIDIA device {device.name}")
    return Hardware(names, fault)


def why_unusable(hardware: Hardware, *, is_cuda_build: bool) -> list[str]:
    """Each cause, with its fix, of TensorFlow seeing fewer GPUs than there are."""
    causes = []
    if hardware.driver_fault:
        causes.append(
            f"The driver is not working ({hardware.driver_fault}). Install NVIDIA's driver and "
            "reboot; start a container with `--gpus all`."
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        listed = [name for name in visible.split(",") if name.strip() not in ("", "-1")]
        if len(listed) < len(hardware.names):
            causes.append(f"CUDA_VISIBLE_DEVICES={visible!r} hides GPUs. Unset it to use them all.")
    if not is_cuda_build:
        causes.append(
            "TensorFlow has no GPU support on native Windows. Run it under WSL2."
            if sys.platform == "win32"
            else "This TensorFlow is built for CPUs only. Uninstall it, and run "
            "`pip install 'tensorflow[and-cuda]'`."
        )
    elif missing := _missing_cuda_packages():
        causes.append(
            f"TensorFlow's CUDA libraries are not installed ({', '.join(missing[:3])}"
            f"{', ...' * (len(missing) > 3)}). Unless the system provides them, run "
            "`pip install 'tensorflow[and-cuda]'`."
        )
    return causes or [
        "The cause is not a common one. Run this again with TF_CPP_MIN_LOG_LEVEL=0 and "
        "TF_CPP_MAX_VLOG_LEVEL=1, and TensorFlow names the library or device that it skips."
    ]


def _missing_cuda_packages() -> list[str]:
    missing, requirements = [], None
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        requirements = importlib.metadata.requires("tensorflow")
    for requirement in requirements or []:
        if "and-cuda" in requirement:
            name = re.split(r"[^\w.-]", requirement)[0]
            try:
                importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:
                missing.append(name)
    return missing
