"""Where a key encoder's method gets its negatives. This base takes the batch's own keys, and `Store` keeps old ones."""

from typing import Any

from torch import Tensor, nn

from moco.data.plan import Plan
from moco.losses.candidates import Candidates
from moco.losses.tally import Metrics
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.keys import Riders
from moco.methods.method import Method


class Negatives(nn.Module):
    """`plan`, `note`, `measures` and `obstacle` are as in `Method`."""

    def __init__(self, contrast: Contrast) -> None:
        super().__init__()
        self.contrast = contrast

    def plan(self, plan: Plan) -> dict[str, Any]:
        return self.contrast.plan(plan.step, len(plan.ids))

    def riders(self, batch: Batch) -> Riders | None:
        """Views for the key pass to take along. `maintain` gets their features."""
        return None

    def maintain(self, batch: Batch, queries: Tensor, keys: Tensor | None, riders: Tensor | None = None) -> Metrics:
        """Refresh, then measure what the loss is about to see. `keys` are the global batch's; a bank has none."""
        return {}

    def candidates(self, batch: Batch, keys: Any) -> Candidates:
        return self.contrast.candidates(batch, keys, batch.tags, mask_own=True)

    def add(self, batch: Batch, features: dict[int, Tensor]) -> None:
        """For each view, the global batch's features in the order of their encoding."""

    def note(self, plan: Plan) -> Metrics:
        return {}

    def measures(self, step: int) -> bool:
        return False

    def obstacle(self) -> str | None:
        return None


class StoreMethod(Method):
    """A method whose work on the host is all its `store`'s."""

    store: Negatives

    def plan(self, plan: Plan) -> dict[str, Any]:
        return self.store.plan(plan)

    def note(self, plan: Plan) -> Metrics:
        return self.store.note(plan)

    def measures(self, step: int) -> bool:
        return self.store.measures(step)

    def obstacle(self) -> str | None:
        return super().obstacle() or self.store.obstacle()
