"""Says which variants should fit a device's registers, before any is compiled.

Demands are in a lane's 32-bit registers, and follow what Mesa's compilers for AMD, Intel and Apple take.
A driver that reports spills has the last word.
"""

from __future__ import annotations

from convolt.backends.gpu.host import Capabilities
from convolt.backends.gpu.library import Kernel
from convolt.backends.gpu.selectors.operands import OCTET

_SPARE = 40  # for addresses, counters and the input on its way to shared memory
LARGEST_TILED_HEAD = 128  # MAX_OCTETS in heads.slang


def fits_registers(kernel: Kernel, device: Capabilities) -> bool:
    """Where the cost model weighs registers itself, lean variants have nothing to offer."""
    if device.registers is None:
        return not kernel.parameters.get("LEAN")
    return _SPARE + _demand(kernel, device) <= device.registers


def _demand(kernel: Kernel, device: Capabilities) -> int:
    sizes = kernel.parameters
    match kernel.family:
        case "conv_gemm" | "conv_halo" | "matmul_streamed" | "matmul_gemm":
            fragment = kernel.matrix_size**2 // device.lanes
            down, across = sizes["FRAGMENTS_M"], sizes["FRAGMENTS_N"]
            # A kernel that streams no weights holds a whole step of both operands on their way in.
            ahead = sizes.get("AHEAD", sizes.get("DEPTH", 0) // kernel.matrix_size)
            operands = down + across * (1 + ahead)
            return fragment * down * across + fragment // 2 * device.operand_copies * operands
        # Variants for smaller heads have no other kernel to yield to.
        case "attention_gemm" if sizes["HEAD"] > LARGEST_TILED_HEAD:
            return (2 * sizes["HEAD"] + 4 * kernel.matrix_size) * kernel.matrix_size // device.lanes + _SPARE
        case "conv_tiled":
            return sizes["PIXELS"] * 2 * OCTET
        case "matmul_tiled":
            return (sizes["ROWS"] + 4) * OCTET
    return 0
