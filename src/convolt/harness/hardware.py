"""Opens the hardware of a run, for convolt and for PyTorch, and says which versions drive it."""

from __future__ import annotations

from importlib import metadata

from convolt.backends.base import DeviceInfo
from convolt.cores import thread_count
from convolt.errors import UsageError
from convolt.runtime.devices import open_device


def describe_device(name: str) -> tuple[DeviceInfo, dict[str, str]]:
    """Opens one of our devices, and returns its description and the versions of convolt and its driver."""
    info = open_device(name).info
    return info, own_versions(info)


def own_versions(info: DeviceInfo) -> dict[str, str]:
    try:
        version = metadata.version("convolt")
    except metadata.PackageNotFoundError:
        version = "from source"
    return {"convolt": version, "driver": info.driver}


def open_torch(ours: DeviceInfo) -> tuple[str, dict[str, str]]:
    """Sets PyTorch up to run at its quickest on the hardware of our device.

    Returns PyTorch's name for that hardware, and the versions of PyTorch and cuDNN.
    """
    try:
        import torch
    except ImportError:
        raise UsageError("PyTorch was not found: install it with `pip install torch`") from None
    device = _torch_name(ours)
    torch.set_num_threads(thread_count())
    versions = {"torch": str(torch.__version__)}
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        versions["cuDNN"] = str(torch.backends.cudnn.version())
    return device, versions


def _torch_name(ours: DeviceInfo) -> str:
    import torch

    if ours.kind == "cpu":
        return "cpu"
    if ours.name.startswith("metal") and torch.backends.mps.is_available():
        return "mps"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if torch.cuda.get_device_name(index).strip() == ours.description.strip():
            return f"cuda:{index}"
    raise UsageError(f"this build of PyTorch cannot run on {ours.description}; see pytorch.org for others")
