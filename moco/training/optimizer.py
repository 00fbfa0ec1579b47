"""Optimisers whose learning rate is a tensor and whose state is there from the start, so that a graph can hold them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moco.distributed.gradients import GradientMean
from moco.system.private import foreach
from moco.training.muon import Muon, turn_into_updates

_TRUST = 0.001  # LARS: the size of an update, as a share of the weight's


class Optimizer:
    """`kind` is sgd, adamw, lamb, lars or muon. With `scaled`, the loss is scaled up for float16's sake.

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
        self.kind, self.weight_decay, self.clip, self.muon = kind, weight_decay, clip, muon
        # A scalar, such as a learnt temperature, never decays. LARS also exempts biases and normalisation layers.
        self._learnt, self._decay_from_ndim = learnt, 2 if kind == "lars" else 1
        self.decayed, exempt = self._split(self._decay_from_ndim)
        in_backbone, matrices, device = set(backbone), muon.matrices if muon else {}, learnt[0].device
        decay = 0.0 if kind == "lars" else weight_decay  # LARS applies its own
        kinds: list[tuple[list[Tensor], dict[str, float]]] = [
            ([p for p in self.decayed if p not in matrices], {"weight_decay": decay}),
            (exempt, {"weight_decay": 0.0}),
        ]
        if muon:
            kinds.append((list(matrices), {"weight_decay": muon.decay, "momentum": 0.0, "muon": True}))
        groups = []
        for inside in (False, True):
            for candidates, options in kinds:
                members = [parameter for parameter in candidates if (parameter in in_backbone) == inside]
                if members:
                    groups.append({"params": members, "backbone": inside, **options})
        adam = kind in ("adamw", "lamb")
        self.inner = (
            torch.optim.AdamW(groups, fused=True, capturable=device.type == "cuda")
            if adam
            else torch.optim.SGD(groups, momentum=0.9, fused=True)
        )
        names = ("exp_avg", "exp_avg_sq") if adam else ("momentum_buffer",)
        for parameter in learnt:
            self.inner.state[parameter] = {name: torch.zeros_like(parameter) for name in names}
            if adam:
                self.inner.state[parameter]["step"] = torch.zeros((), device=device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=scaled)
        self._mean = GradientMean(learnt)

    def _split(self, ndim: int) -> tuple[list[Tensor], list[Tensor]]:
        return [p for p in self._learnt if p.ndim >= ndim], [p for p in self._learnt if p.ndim < ndim]

    def _states(self, ndim: int) -> list[dict[str, Tensor]]:
        return [self.inner.state[parameter] for group in self._split(ndim) for parameter in group]

    def step(self, loss: Tensor, rate: Tensor) -> None:
        """The backward pass, the mean over ranks and the update. No gradient is left behind.

        `rate` is one learning rate for all, or the head's and the backbone's, and then Muon's for each.
        """
        try:
            self.scaler.scale(loss).backward()
        except Exception:
            self._mean.abandon()
            raise
        self._mean.finish()
        if self.clip or self.kind in ("lars", "muon"):
            self.scaler.unscale_(self.inner)
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self._learnt, self.clip, foreach=True)
        if self.kind == "lars":
            self._lars_scale([parameter for parameter in self.decayed if parameter.grad is not None])
        if self.muon:
            self._orthogonalise(self.muon)
        rates = (rate if rate.ndim else rate.expand(4)).unbind()
        for group in self.inner.param_groups:
            group["lr"] = rates[group["backbone"] + (2 if "muon" in group else 0)]
        if self.kind == "lamb":
            self._lamb_step()
        else:
            self.scaler.step(self.inner)
        self.scaler.update()
        self.inner.zero_grad()

    def _orthogonalise(self, muon: Muon) -> None:
        weights = [weight for weight in muon.matrices if weight.grad is not None]
        if not weights:
            return
        momenta = [self.inner.state[weight]["momentum_buffer"] for weight in weights]
        turn_into_updates(muon, weights, momenta, self.scaler.is_enabled())

    @torch.no_grad()
    def _lamb_step(self) -> None:
        """LAMB: each tensor moves in AdamW's direction, by its rate times its own norm."""
        groups = self.inner.param_groups
        weights = [weight for group in groups for weight in group["params"]]
        rates = torch.cat([group["lr"].expand(len(group["params"])) for group in groups])
        before = foreach("mul", weights, 1.0)
        for group in groups:
            group["lr"] = torch.ones_like(group["lr"])
        self.scaler.step(self.inner)
        foreach("sub_", weights, before)  # they now hold the whole of AdamW's move, or 0 if it was skipped
        size, move = (torch.stack(foreach("norm", tensors)) for tensors in (before, weights))
        foreach("mul_", weights, list((rates * torch.where((size > 0) & (move > 0), size / move, 1.0)).unbind()))
        foreach("add_", weights, before)

    @torch.no_grad()
    def _lars_scale(self, weights: list[Tensor]) -> None:
        """LARS: each layer's gradient with its decay, scaled to a fixed share of its weight."""
        if not weights:
            return
        gradients: list[Any] = [weight.grad for weight in weights]
        size, slope = (torch.stack(foreach("norm", tensors)) for tensors in (weights, gradients))
        trust = _TRUST * size / (slope + self.weight_decay * size + 1e-8)
        foreach("add_", gradients, weights, alpha=self.weight_decay)
        foreach("mul_", gradients, list(torch.where((size > 0) & (slope > 0), trust, 1.0).unbind()))

    def state_dict(self) -> dict[str, Any]:
        """Parameters with at least `least` dimensions come first."""
        states = dict(enumerate(self._states(self._decay_from_ndim)))
        return {"state": states, "least": self._decay_from_ndim, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """In place. It also clears what a step that failed midway has left."""
        states = self._states(state["least"])
        for index, saved in state["state"].items():
            for name, tensor in saved.items():
                states[index][name].copy_(tensor)
        self.scaler.load_state_dict(state["scaler"])
        self.inner.zero_grad()
        self._mean.reset()
