"""How the instruction sets differ."""

from dataclasses import dataclass

from onnxkiln.base.cpu import Cpu, host_cpu, host_l2_bytes

_LARGEST_L2 = 2 << 20  # A larger one is shared between cores.


@dataclass(frozen=True)
class Isa:
    cpu: Cpu
    lanes: int  # How many 32-bit values a vector register holds.
    registers: int
    # The rows of a product's tile, by its width in vectors. The sums, one row of the right operand
    # and one broadcast value must all fit in registers; 8 row pointers are all that fit beside
    # the loop's own in x86's integer registers.
    tile_rows: tuple[tuple[int, int], ...]
    cheap_masks: bool  # Whether a masked access costs no more than a plain one.
    # The L2 cache of the usual core. Sums are cut into segments by it, and not by this machine's,
    # so that every machine rounds alike.
    usual_l2_bytes: int

    @property
    def l2_bytes(self) -> int:
        """This machine's L2 cache for one core, if the code is for this machine."""
        own = host_l2_bytes() if self.cpu == host_cpu() else None
        return min(own or self.usual_l2_bytes, _LARGEST_L2)

    @property
    def is_arm(self) -> bool:
        return self.cpu.is_arm

    @property
    def widest_tile(self) -> int:
        return max(dict(self.tile_rows))

    def has(self, feature: str) -> bool:
        return feature in self.cpu.features


def isa_for(cpu: Cpu) -> Isa:
    if "avx512f" in cpu.features:
        return Isa(
            cpu, 16, 32, ((1, 8), (2, 8), (3, 8), (4, 6)), cheap_masks=True, usual_l2_bytes=1 << 20
        )
    if "avx2" in cpu.features:
        return Isa(cpu, 8, 16, ((1, 8), (2, 6)), cheap_masks=False, usual_l2_bytes=1 << 19)
    return Isa(
        cpu, 4, 32, ((1, 8), (2, 8), (3, 6), (4, 6)), cheap_masks=False, usual_l2_bytes=1 << 19
    )
