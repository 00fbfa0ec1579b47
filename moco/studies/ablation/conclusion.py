"""Where a recipe's gain came from, in sentences."""

from collections.abc import Iterator, Mapping

from moco.config.schema import Config
from moco.runs.scores import known_scores
from moco.studies.ablation.controls import RIVALS, Name, has_momentum
from moco.studies.naming import listed
from moco.studies.verdicts import Difference, Scores, Verdict, difference

UNTRAINED = "untrained"
Pairs = list[tuple[str, str]]  # of arms: an effect is the sum of first − second


def equal_time(name: str) -> str:
    return f"{name}, equal time"


class Conclusion:
    """`scores` are those of the planned arms and of the untrained encoder. `config` is the recipe's."""

    def __init__(self, scores: Mapping[str, Scores], config: Config, younger: Config | None, metric: str) -> None:
        self.scores, self.config, self.metric = scores, config, metric
        # The younger store refreshes by a policy of its own, so it differs by age alone from the arm that has none.
        replaces_policy = younger is not None and younger.refresh != config.refresh and Name.UNREFRESHED in scores
        self._younger_than = Name.UNREFRESHED if replaces_policy else Name.RECIPE
        self.others = [name for name in scores if name not in (Name.RECIPE, UNTRAINED)]
        self._comparisons = len(self.parts()) - 1 + len(self.checks()) + len(self.others)

    def parts(self) -> dict[str, Pairs]:
        """The steps from the untrained encoder through the controls to the recipe. They add up to its gain."""
        parts: dict[str, Pairs] = {"the loss alone": [(Name.PLAIN, UNTRAINED)]}
        small_store: tuple[str, str] = Name.EXACT, Name.PLAIN
        if Name.EXACT_PLAIN in self.scores:  # the method has momentum only with a store
            parts["momentum"] = [(Name.EXACT, Name.EXACT_PLAIN)]
            small_store = Name.EXACT_PLAIN, Name.PLAIN
        elif has_momentum(self.config):
            parts["momentum"] = [(Name.MOMENTUM, Name.PLAIN)]
            small_store = Name.EXACT, Name.MOMENTUM
        # A loss with labels takes its positives from the store too. `checks` tells the two apart.
        stored = "negatives and stored positives" if self.config.objective_has("labels") else "negatives"
        parts[f"the count of {stored}"] = [small_store, (Name.RECIPE, Name.FEWER)]
        staleness = "staleness, with a bank in place of a queue" if self.config.uses_bank else "staleness"
        parts[staleness] = [(Name.FEWER, Name.EXACT)]
        return parts

    def checks(self) -> dict[str, Pairs]:
        pairs = {
            "fresher negatives at the same count": (Name.YOUNGER, self._younger_than),
            "the recipe's refresh policy": (Name.RECIPE, Name.UNREFRESHED),
            "fresh mining in place of the stored features": (Name.RECIPE, Name.STALE),
            "the stored positives": (Name.RECIPE, Name.NEGATIVES),
            "the stored negatives": (Name.RECIPE, Name.POSITIVES),
        }
        return {name: [pair] for name, pair in pairs.items() if set(pair) <= self.scores.keys()}

    def effect(self, pairs: Pairs) -> Difference | None:
        """None unless all its arms have a finished run."""
        if not all(name in self.scores and self.scores[name].by_seed for pair in pairs for name in pair):
            return None
        scores = [(self.scores[first], self.scores[second]) for first, second in pairs]
        between_arms = pairs[0][1] != UNTRAINED  # whether training helps at all is no pick among many
        return difference(scores, self.metric, self._comparisons if between_arms else 1)

    def _sentence(self, subject: str, pairs: Pairs) -> str:
        gap = self.effect(pairs)
        return f"{subject}: {gap:+}, {gap.verdict}." if gap else f"{subject}: there is no finished control."

    def _is_clear(self, pairs: Pairs) -> bool:
        gap = self.effect(pairs)
        return gap is not None and gap.verdict is Verdict.DIFFERENT

    def _against_controls(self, time_shares: Mapping[str, float]) -> Iterator[str]:
        """Those without a store and those at equal time always, and any other that is not within noise."""
        for name in self.others:
            pairs: Pairs = [(Name.RECIPE, name)]
            gap = self.effect(pairs)
            notable = gap and gap.verdict in (Verdict.DIFFERENT, Verdict.UNCONFIRMED, Verdict.SEEDS_ONLY)
            if name in time_shares:
                yield self._sentence(f'The recipe against "{name}" ({time_shares[name]:.0%} of its time)', pairs)
            elif name in (Name.PLAIN, Name.TWO_VIEWS, *RIVALS) or notable:
                yield self._sentence(f'The recipe against "{name}"', pairs)

    def sentences(self, split: str, time_shares: Mapping[str, float]) -> list[str]:
        """`time_shares` has, for each arm at equal time, the share of the recipe's time that it took."""
        title, gain = known_scores()[self.metric].title, self.effect([(Name.RECIPE, UNTRAINED)])
        if gain is None:
            return [f"No run of the recipe has a {title} from before and after training, so nothing can be said."]
        clear = [name for name, pairs in self.parts().items() if self._is_clear(pairs)]
        causes = f"Of its parts, these runs show an effect of {listed(clear)}." if clear else ""
        return [
            f"Training the recipe changes {title} on the {split} split by {gain:+} ({gain.verdict}). "
            + (causes or "These runs show no effect of any one part."),
            *(self._sentence(f"From {name}", pairs) for name, pairs in self.parts().items()),
            *(self._sentence(f"Outside that sum, {name}", pairs) for name, pairs in self.checks().items()),
            *self._against_controls(time_shares),
        ]
