"""Named kinds of network link, as plain data. The figures are illustrative, not measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from edge_pulse.errors import EdgePulseError


@dataclass(frozen=True)
class LinkProfile:
    """How a link behaves. Down is from the broker to the device."""

    name: str
    down_bits_per_s: float
    up_bits_per_s: float
    delay_s: float = 0.0
    """One way."""
    jitter_s: float = 0.0
    """The most that is added to the delay, at random."""
    mean_s_between_cuts: float = math.inf
    cut_s: float = 0.0
    """How long the link stays down after a cut."""

    def __post_init__(self) -> None:
        for field in ("down_bits_per_s", "up_bits_per_s", "mean_s_between_cuts"):
            if not getattr(self, field) > 0:
                raise EdgePulseError(f"link {self.name!r}: {field} must be above 0")
        for field in ("delay_s", "jitter_s", "cut_s"):
            if not 0 <= getattr(self, field) < math.inf:
                raise EdgePulseError(f"link {self.name!r}: {field} must be finite, and 0 or more")


CLEAR = LinkProfile("clear", math.inf, math.inf)
PROFILES: Mapping[str, LinkProfile] = MappingProxyType(
    {
        profile.name: profile
        for profile in (
            LinkProfile("wifi", 20e6, 10e6, 0.005, 0.010, mean_s_between_cuts=45, cut_s=1),
            LinkProfile("lte", 5e6, 1e6, 0.040, 0.030, mean_s_between_cuts=35, cut_s=2),
            LinkProfile("satellite", 1.5e6, 256e3, 0.300, 0.050, mean_s_between_cuts=60, cut_s=3),
            LinkProfile("narrowband", 64e3, 32e3, 0.400, 0.200, mean_s_between_cuts=120, cut_s=5),
        )
    }
)
