"""What Vulkan does not say of a GPU, concluded from its maker, its driver and the things that it does say."""

from __future__ import annotations

from typing import NamedTuple

NVIDIA, AMD, INTEL, APPLE = 0x10DE, 0x1002, 0x8086, 0x106B
_AMD_OWN_DRIVERS, _NVIDIA_OWN_DRIVER, _HONEYKRISP = (1, 2), 4, 26  # values of VkDriverId


class Traits(NamedTuple):
    vendor: int
    driver: int
    has_mixed_dot_products: bool  # of signed by unsigned bytes, which AMD added along with matrix units
    has_float8: bool

    @property
    def has_real_matrices(self) -> bool:
        """AMD's own drivers offer matrices on GPUs before RDNA3 too, and emulate them slowly."""
        return self.driver not in _AMD_OWN_DRIVERS or self.has_mixed_dot_products

    @property
    def registers(self) -> int | None:
        """The 32-bit registers of one lane, in the narrowest subgroup. None is for NVIDIA's, as tuned on."""
        if self.vendor == NVIDIA:
            return None
        is_apple = self.driver == _HONEYKRISP or self.vendor == APPLE
        return 128 if is_apple or self.vendor == INTEL else 256 if self.vendor == AMD else 192

    @property
    def operand_copies(self) -> int:
        """RDNA3 holds a product's operands in both halves of a subgroup. RDNA4 brought 8-bit floats."""
        return 2 if self.vendor == AMD and not self.has_float8 else 1

    @property
    def may_report_spills(self) -> bool:
        return self.driver != _NVIDIA_OWN_DRIVER
