from abc import ABC, abstractmethod
from typing import Any

from moco.memory.bucket import FeatureBucket
from moco.memory.staleness import Present


class Policy(ABC):
    @abstractmethod
    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        """Update stored features in place. Returns how many samples were encoded for it."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """An empty state starts the policy afresh."""
