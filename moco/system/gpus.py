"""The machine's NVIDIA cards as the driver sees them, and the build of torch that can use them.

It imports only the standard library: `tools/setup` runs it before anything is installed, and takes from its output
the options that make pip find that build.
"""

import os
import shutil
import subprocess
from typing import NamedTuple


class Card(NamedTuple):
    uuid: str
    name: str
    capability: float | None  # drivers before 510 do not say
    driver: int


class Build(NamedTuple):
    cuda: str
    least_driver: int
    capabilities: tuple[float, float]  # the least and the greatest

    @property
    def url(self) -> str:
        return f"https://download.pytorch.org/whl/cu{self.cuda.replace('.', '')}"

    def suits(self, card: Card) -> bool:
        least, greatest = self.capabilities
        return card.driver >= self.least_driver and least <= (card.capability or least) <= greatest


# PyPI has the first, for the torch in constraints.txt. The last release with the second is torch 2.14.
BUILDS = Build("13.2", 580, (7.5, 12.9)), Build("12.6", 525, (5.0, 9.0))


def _query(fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.split(", ") for line in listing.stdout.splitlines() if line.count(", ") == fields.count(",")]


def _named() -> list[str] | None:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if named is None else [name for name in named.split(",") if name not in ("", "-1")]


def cards() -> list[Card]:
    """Empty where CUDA_VISIBLE_DEVICES hides them all."""
    if _named() == [] or not shutil.which("nvidia-smi"):
        return []
    capabilities = {uuid: float(value) for uuid, value in _query("uuid,compute_cap") if value[0].isdecimal()}
    listed = _query("uuid,name,driver_version")
    return [Card(uuid, name, capabilities.get(uuid), int(driver.partition(".")[0])) for uuid, name, driver in listed]


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES can name them."""
    return _named() or [card.uuid for card in cards()]


def build_for(found: list[Card]) -> Build | None:
    return next((build for build in BUILDS if all(map(build.suits, found))), None)


def remedy(found: list[Card], cuda: str | None) -> str:
    """For cards that torch cannot use. `cuda` is the version that it was built for."""
    build = build_for(found)
    if build and build.cuda.partition(".")[0] != (cuda or "").partition(".")[0]:
        install = f"pip install --force-reinstall torch torchvision --index-url {build.url}"
        return f"Install the build for CUDA {build.cuda} (`{install}`)"
    if build:
        return "This build should suit it, so check CUDA_VISIBLE_DEVICES and restart the driver"
    newer = build_for([card._replace(driver=BUILDS[0].least_driver) for card in found])
    return f"Update the driver to {newer.least_driver} or later" if newer else "No build of torch covers these cards"


if __name__ == "__main__":
    chosen = build_for(cards())
    print(f"--index-url {chosen.url}" if chosen and chosen != BUILDS[0] else "")
