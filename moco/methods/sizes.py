"""How large queries are at each step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    side: int
    grow_from: float
    small_crops: int
    steps: int

    def plan(self, step: int) -> dict[str, int]:
        """Two smaller sides, each for a third of the run."""
        third = 3 * step // self.steps
        if third > 1 or self.grow_from == 1:
            return {}
        return {"side": round(self.side * (self.grow_from + (1 - self.grow_from) * third / 2))}
