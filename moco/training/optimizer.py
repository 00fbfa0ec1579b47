"""Optimisers whose rate is a tensor and whose state is there from the start, so that a graph can hold them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moco.distributed.gradients import GradientMean
from moco.system.private import foreach
from moco.training.muon import Muon, turn_into_updates

_TRUST = 0.001  # LARS: the size of an update, as a share of the weight's


class Optimizer:
    """`kind` is sgd, adamw, lars or muon. With `scaled`, the loss is scaled up for float16's sake.

    `backbone` are those of the parameters that have a rate of their own. `clip` bounds the whole gradient's norm.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        kind: str,
        weight_decay: float,
        scaled: bool = False,
        backbone: Iterable[Tensor] = (),
        clip: float | None = None,
        muon: Muon | None = None,
    ) -> None:
        learnt = [parameter for parameter in parameters if parameter.requires_grad]
        # A scalar, such as a learnt temperature, never decays. LARS also exempts biases and normalisation layers.
        self._learnt, self._least = learnt, 2 if kind == "lars" else 1
        self.decayed, exempt = self._split(self._least)
        self.kind, self.weight_decay, self.clip, device = kind, weight_decay, clip, learnt[0].device
        apart, self.muon, matrices = set(backbone), muon, set(muon.matrices if muon else ())
        decay = 0.0 if kind == "lars" else weight_decay
        kinds: list[tuple[list[Tensor], dict[str, float]]] = [
            ([p for p in self.decayed if p not in matrices], {"weight_decay": decay}),
            (exempt, {"weight_decay": 0.0}),
        ]
        if muon:
            kinds.append((muon.matrices, {"weight_decay": muon.decay, "momentum": 0.0, "factor": muon.factor}))
        groups = [
            {"params": members, "backbone": inside, **options}
            for inside in (False, True)
            for parameters, options in kinds
            if (members := [parameter for parameter in parameters if (parameter in apart) == inside])
        ]
        self.inner = (
            torch.optim.AdamW(groups, fused=True, capturable=device.type == "cuda")
            if kind == "adamw"
            else torch.optim.SGD(groups, momentum=0.9, fused=True)
        )
        names = ("exp_avg", "exp_avg_sq") if kind == "adamw" else ("momentum_buffer",)
        for parameter in learnt:
            self.inner.state[parameter] = {name: torch.zeros_like(parameter) for name in names}
            if kind == "adamw":
                self.inner.state[parameter]["step"] = torch.zeros((), device=device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=scaled)
        self._mean = GradientMean(learnt)

    def _split(self, least: int) -> tuple[list[Tensor], list[Tensor]]:
        return [p for p in self._learnt if p.ndim >= least], [p for p in self._learnt if p.ndim < least]

    def _states(self, least: int) -> list[dict[str, Tensor]]:
        return [self.inner.state[parameter] for group in self._split(least) for parameter in group]

    def step(self, loss: Tensor, rate: Tensor) -> None:
        """The backward pass, the mean over ranks and the update. No gradient is left behind.

        `rate` is one number, or two, of which the second is the backbone's.
        """
        self.scaler.scale(loss).backward()
        self._mean.finish()
        if self.clip or self.kind in ("lars", "muon"):
            self.scaler.unscale_(self.inner)
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self._learnt, self.clip, foreach=True)
        if self.kind == "lars":
            self._adapt([parameter for parameter in self.decayed if parameter.grad is not None])
        if self.muon and (moved := [weight for weight in self.muon.matrices if weight.grad is not None]):
            gradients: list[Any] = [weight.grad for weight in moved]
            momenta = [self.inner.state[weight]["momentum_buffer"] for weight in moved]
            turn_into_updates(gradients, momenta, self.muon.dtype, self.scaler.is_enabled())
        rates = rate.expand(2).unbind()
        for group in self.inner.param_groups:
            group["lr"] = rates[group["backbone"]]
            if "factor" in group:
                group["lr"] = group["lr"] * group["factor"]
        self.scaler.step(self.inner)
        self.scaler.update()
        self.inner.zero_grad()

    @torch.no_grad()
    def _adapt(self, weights: list[Tensor]) -> None:
        """LARS: each layer's gradient with its decay, scaled to a fixed share of its weight."""
        if not weights:
            return
        gradients: list[Any] = [weight.grad for weight in weights]
        size, pull = (torch.stack(foreach("norm", tensors)) for tensors in (weights, gradients))
        trust = _TRUST * size / (pull + self.weight_decay * size + 1e-8)
        foreach("add_", gradients, weights, alpha=self.weight_decay)
        foreach("mul_", gradients, list(torch.where((size > 0) & (pull > 0), trust, 1.0).unbind()))

    def state_dict(self) -> dict[str, Any]:
        """Parameters with at least `least` dimensions come first."""
        states = dict(enumerate(self._states(self._least)))
        return {"state": states, "least": self._least, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """In place. It also clears what a step that failed midway has left."""
        states = self._states(state["least"])
        for index, saved in state["state"].items():
            for name, tensor in saved.items():
                states[index][name].copy_(tensor)
        self.scaler.load_state_dict(state["scaler"])
        self.inner.zero_grad()
        self._mean.reset()
