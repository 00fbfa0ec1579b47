"""Where a recipe's gain came from, in one paragraph. Every figure is a difference taken seed by seed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from moco.studies.ablation.controls import Name
from moco.studies.report.compare import Estimate

UNTRAINED = "untrained"
Scores = Mapping[str, Mapping[int, float]]  # by arm and by seed


def equal_time(name: str) -> str:
    return f"{name}, equal time"


def paired(scores: Scores, *differences: tuple[str, str]) -> Estimate | None:
    """The sum of these differences, over the seeds that all their arms have finished."""
    seeds = set.intersection(*(set(scores.get(name, ())) for pair in differences for name in pair))
    sums = [sum(scores[more][seed] - scores[less][seed] for more, less in differences) for seed in sorted(seeds)]
    return Estimate.of(sums) if sums else None


def _tied(gap: Estimate) -> bool:
    """Scores on few samples move in whole samples, so seeds may agree by chance. That does not mean no noise."""
    return gap.margin is not None and gap.margin < 1e-4


def _clear(gap: Estimate) -> bool:
    return gap.margin is not None and not _tied(gap) and abs(gap.mean) > gap.margin


def _said(gap: Estimate) -> str:
    return f"{gap.mean:+.2f} in every seed, which gives no interval" if _tied(gap) else gap.signed


def _listed(items: list[str], last: str) -> str:
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _effects(parts: Mapping[str, Estimate | None]) -> Iterator[str]:
    measured = {name: gap for name, gap in parts.items() if gap}
    if clear := [f"{name} gives {gap.signed}" for name, gap in measured.items() if _clear(gap)]:
        sentence = _listed(clear, "and")
        yield f"{sentence[0].upper()}{sentence[1:]}."
    if unclear := [f"{name} ({_said(gap)})" for name, gap in measured.items() if not _clear(gap)]:
        yield f"The seeds cannot tell the effect of {_listed(unclear, 'or')} from zero."
    if missing := [name for name in parts if name not in measured]:
        yield f"There is no finished control for {_listed(missing, 'or')}."


def _against(gap: Estimate | None, other: str) -> str:
    if gap is None:
        return f"there is no finished run of {other} to compare with"
    if not _clear(gap):
        return f"the seeds cannot tell the recipe from {other} ({_said(gap)})"
    return f"the recipe is {'above' if gap.mean > 0 else 'below'} {other} ({_said(gap)})"


@dataclass(frozen=True)
class Account:
    """The steps from the untrained encoder through the controls to the recipe add up to its gain."""

    scores: Scores
    momentum: bool  # whether the recipe has any
    younger_than: Name  # the arm from which the younger store differs by age alone
    timed: Mapping[str, float]  # for each control that was given the recipe's time, the share of it that it took

    def _parts(self) -> dict[str, Estimate | None]:
        scores, momentum, small_store = self.scores, (Name.MOMENTUM, Name.PLAIN), (Name.EXACT, Name.PLAIN)
        if Name.EXACT_PLAIN in scores:  # the method has momentum only with a store
            momentum, small_store = (Name.EXACT, Name.EXACT_PLAIN), (Name.EXACT_PLAIN, Name.PLAIN)
        elif self.momentum:
            small_store = Name.EXACT, Name.MOMENTUM
        return {
            "the loss alone": paired(scores, (Name.PLAIN, UNTRAINED)),
            **({"momentum": paired(scores, momentum)} if self.momentum else {}),
            "the count of negatives": paired(scores, small_store, (Name.RECIPE, Name.FEWER)),
            "lost freshness": paired(scores, (Name.FEWER, Name.EXACT)),
        }

    def _checks(self) -> dict[str, Estimate | None]:
        pairs = {
            "making as many negatives younger": (Name.YOUNGER, self.younger_than),
            "the recipe's refresh policy": (Name.RECIPE, Name.UNREFRESHED),
            "mining afresh in place of using the stored features": (Name.RECIPE, Name.STALE),
        }
        return {name: paired(self.scores, pair) for name, pair in pairs.items() if set(pair) <= self.scores.keys()}

    def paragraph(self, metric: str, split: str) -> str:
        if not (gain := paired(self.scores, (Name.RECIPE, UNTRAINED))):
            return f"No run of the recipe has a {metric} from before and after training, so nothing can be said."
        seeds, parts = len(self.scores[Name.RECIPE]), self._parts()
        basis = f"{seeds} paired seeds, with 95% intervals" if seeds > 1 else "one seed, which cannot show noise"
        sentences = [
            f"On the {split} split ({basis}), training the recipe changes {metric} by {_said(gain)}, "
            f"from {_listed(list(parts), 'and')}.",
            *_effects(parts),
        ]
        if checks := list(_effects(self._checks())):
            sentences += [f"Apart from that sum, {checks[0][0].lower()}{checks[0][1:]}", *checks[1:]]
        plain = _against(paired(self.scores, (Name.RECIPE, Name.PLAIN)), f'"{Name.PLAIN}"')
        sentences.append(f"At equal steps, {plain}.")
        for name, share in self.timed.items():
            verdict = _against(paired(self.scores, (Name.RECIPE, equal_time(name))), f'"{name}"')
            sentences.append(f"At equal time, {verdict}, which took {share:.0%} of the recipe's.")
        return " ".join(sentences)
