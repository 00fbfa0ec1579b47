"""Refresh policies: ways to bring a bucket up to date within a budget."""

from moco.memory.policies.moments import Moments
from moco.memory.policies.policy import Choice, PlannedPolicy, Policy
from moco.memory.policies.reencode import Full, Hardest, Oldest
from moco.memory.policies.transport import Transport


def no_policy() -> None:
    """What `refresh.policy=none` makes."""


__all__ = ["Choice", "Full", "Hardest", "Moments", "Oldest", "PlannedPolicy", "Policy", "Transport", "no_policy"]
