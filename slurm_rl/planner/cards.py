"""The GPUs that can be planned for, by their data sheets."""

import re
from dataclasses import dataclass

from slurm_rl.config import Config
from slurm_rl.config.launcher import Role


@dataclass(frozen=True)
class Card:
    name: str
    gib: float
    flops: float  # dense, in BF16
    memory_rate: float  # bytes a second, as are the next two
    nvlink_rate: float  # in one direction
    network_rate: float  # of one GPU's adapter
    domain: int  # GPUs that NVLink joins

    @property
    def hopper(self) -> bool:
        return self.name in ("H100", "H200")

    def link_rate(self, span: int) -> float:
        """What a collective gets between GPUs that lie up to `span` ranks apart."""
        return 0.7 * (self.nvlink_rate if span <= self.domain else self.network_rate)


CARDS = {
    card.name: card
    for card in [
        Card("H100", 79.6, 989.5e12, 3.35e12, 450e9, 50e9, 8),
        Card("H200", 140.4, 989.5e12, 4.8e12, 450e9, 50e9, 8),
        Card("GB200", 184.0, 2450e12, 8e12, 900e9, 50e9, 64),
        Card("GB300", 277.0, 2450e12, 8e12, 900e9, 100e9, 64),
    ]
}


def usual_card(config: Config) -> Card:
    """For a launcher that names none."""
    return CARDS["GB200" if config.launcher.segment else "H100"]


def named_card(config: Config, role: Role) -> Card | None:
    """By the launcher's type of GPU, or else by its constraint, if that leaves no choice. Some H100s have 94 GB."""
    resources = config.launcher.resources(role)
    text = (resources.gpu_type or resources.constraint or "").upper()
    names = set(re.findall(r"(?<![A-Z])(?:GB|H)\d00(?!.?(?:NVL|9[46]))", text))
    return CARDS.get(names.pop()) if len(names) == 1 and "|" not in text else None
