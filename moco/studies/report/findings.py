"""A report's sentences: what was trained on what, the answer, its caveats, and what the runs warned of."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from moco.config.parse import settings_of
from moco.config.rules import unused
from moco.config.schema import Config
from moco.data.notices import counted, some
from moco.runs.best_checkpoint import DECLINE, Evaluations, finished_decline
from moco.runs.collapse import ADVICE, ALARM, describe_collapse
from moco.runs.folder import Row
from moco.runs.shortcut import SHORTCUT
from moco.studies.naming import SPLIT, listed
from moco.studies.report.comparison import ORIGIN, mismatches
from moco.studies.report.results import Result
from moco.studies.report.study import Arm, Study
from moco.studies.same_data import NAMED, data_name
from moco.studies.verdicts import Difference, Scores, Verdict, difference, sampling_margin

_WARNING = "Warning: "
_FROM_A_LOG = 5  # the last so many, since a count of skipped files follows their names
_MOST_GAPS = 8  # listed for one ranking
_KINDS = {"image": "images", "text": "texts", "series": "time series", "id": "interactions of users and items"}


def _either(values: Iterable[object]) -> str:
    """The distinct values, or the range of many numbers."""
    distinct = list(dict.fromkeys(values))
    numbers = sorted(value for value in distinct if isinstance(value, int | float))
    if len(numbers) < len(distinct):
        return listed(list(map(str, distinct)), "or") if len(distinct) <= 4 else some(list(map(str, distinct)), 4)
    shown = [f"{number:,}" if isinstance(number, int) else f"{number:g}" for number in numbers]
    return listed(shown, "or") if len(shown) <= 4 else f"{shown[0]} to {shown[-1]}"


def _start(config: Config) -> str:
    if config.model.weights:
        return f"from the weights of {Path(config.model.weights).name}"
    return "from published weights" if config.model.pretrained else "from scratch"


def _negatives(configs: list[Config]) -> str:
    sizes = _either(config.queue.size for config in configs if config.stores_features and not config.uses_bank)

    def origin(config: Config) -> str:
        if not config.stores_features:
            return "the data's own" if config.negatives.strategy == "given" else "the batch"
        return "a memory bank of all training samples" if config.uses_bank else f"a queue of {sizes} keys"

    return _either(map(origin, configs))


def _refresh(config: Config) -> str:
    if config.refresh.policy == "none":
        return "never refreshed"
    period = "step" if config.refresh.every == 1 else f"{config.refresh.every:,} steps"
    return f"refreshed every {period} by the policy {config.refresh.policy}"


def _main_settings(config: Config) -> Iterator[tuple[str, float]]:
    """Those that the method reads."""
    method, traits = config.method, config.method_part.traits
    if method.name == "moco_v3":
        yield "initial key encoder momentum", method.momentum
    elif config.has_key_encoder:
        yield "key encoder momentum", method.momentum
    if "method.temperature" not in unused(config) and (method.loss or traits.loss) != "conpl":
        yield "initial temperature" if method.name == "clip" else "temperature", method.temperature
    yield "peak learning rate", config.train.lr
    if config.train.optimizer == "muon":
        yield "Muon's learning rate", config.train.muon_lr
    if config.train.backbone_lr is not None:
        yield "the backbone's learning rate", config.train.backbone_lr


def _training(results: list[Result]) -> Iterator[str]:
    configs = [result.config for result in results if result.config]
    sentence = (
        f"The encoder {_either(Path(config.model.backbone).name for config in configs)} was trained "
        f"{_either(map(_start, configs))} by the method {_either(config.method.name for config in configs)}, "
        f"{_either('with' if config.uses_labels else 'without' for config in configs)} class labels, "
        f"against negatives from {_negatives(configs)}"
    )
    if steps := [result.summary["steps"] for result in results if result.summary]:
        sentence += f", for {_either(steps)} steps of {_either(config.train.batch_size for config in configs)} samples"
    yield f"{sentence}."
    if storing := [config for config in configs if config.stores_features]:
        yield f"Stored negatives were {_either(map(_refresh, storing))}."
    settings = defaultdict(list)
    for name, value in chain.from_iterable(map(_main_settings, configs)):
        settings[name].append(value)
    yield f"Main settings: {'; '.join(f'{name} {_either(values)}' for name, values in settings.items())}."


def _source(config: Config, name: str) -> str:
    """As in 'time series from “eeg”'."""
    traits = config.data_part.traits
    kind = "images with captions" if "prompts" in traits.tasks else _KINDS.get(traits.input or "")
    if not kind or (config.data.root and traits.root != "needed"):  # the root of a public set says little
        kind = config.data.name
    return kind if kind == name else f"{kind} from “{name}”"


def _data(results: list[Result], metric: str) -> str:
    sources = [_source(one.config, one.data or Path(data_name(one.config)).name) for one in results if one.config]
    sentence = f"The data is {_either(sources)}"
    summaries = [result.summary for result in results if not result.is_baseline]
    if trained := [summary["train_samples"] for summary in summaries if "train_samples" in summary]:
        sentence += f", with {_either(trained)} training {'windows' if results[0].size.windowed else 'samples'}"
    if not metric:
        return f"{sentence}."
    splits = []
    for split in dict.fromkeys(result.split for result in results):
        sizes = [result.size for result in results if result.split == split]
        splits.append(f"{split} split ({_either([size for size in sizes if size.samples] or sizes)})")
    return f"{sentence}. Scores are from the {listed(splits)}."


def _failures(results: list[Result]) -> str:
    failed = sum(result.folder.status == "failed" for result in results)
    return f"{failed} of {len(results)} trials failed" if failed and len(results) > 1 else ""


def _introduction(study: Study, drawn: bool) -> list[str]:
    """What was trained, on what, and what was varied."""
    begun = [result for result in study.results if result.config]
    trained = [result for result in begun if not result.is_baseline]
    lines = list(_training(trained)) if trained else []
    if published := [Path(one.config.model.backbone).name for one in begun if one.config and one.is_baseline]:
        lines.append(f"The published weights of {_either(published)} were scored as they are.")
    for data in dict.fromkeys(result.data for result in begun):
        lines.append(_data([result for result in begun if result.data == data], study.metric))
    seeds = _either(len(arm.results) for arm in study.arms if not arm.is_baseline)
    runs = "one seed" if seeds == "1" else f"{seeds} seeds"
    if len(study.arms) > 1:
        keys = [key for key in study.arms[0].values if key not in (ORIGIN, "variant")]
        varied = f" They differ in {listed(keys) if len(keys) <= 6 else some(keys, 6)}." if keys else ""
        each = f", with {runs} each" if seeds else ""
        how = " from a random search" if drawn else ""
        lines.append(f"There are {len(study.arms)} settings{how}{each}.{varied}")
    elif trained:
        lines.append(f"It was run with {runs}.")
    if failures := _failures(study.results):
        left = f", which leaves {counted(len(study.scored), 'setting')} with a score" if len(study.arms) > 1 else ""
        lines.append(f"{failures}{left}.")
    return lines


def _alone(study: Study, arm: Arm) -> Iterator[str]:
    """A setting that has no rival is compared with its own start."""
    metric = study.metric
    subject = study.score.title if len(study.arms) == 1 else f"{study.score.title} of {arm.name}"
    line = f"{subject}: {arm.estimate(metric)} on the {arm.scored_on}"
    untrained = replace(arm.scores(metric), by_seed=arm.by_seed(f"{metric}_untrained"))
    continual = any(result.config.continual.tasks for result in arm.results if result.config)  # it starts on one task
    if untrained.by_seed and len(study.arms) == 1 and not continual:
        gain = difference([(arm.scores(metric), untrained)], metric)
        line += f", from {untrained.mean:.2f} before training ({gain:+}: {gain.verdict})"
    yield f"{line}."
    best = arm.results[0].summary
    if len(study.results) == 1 and f"best_{metric}" in best:
        yield f"best.pt is from step {best['best_step']}, where it scored {best[f'best_{metric}']:.2f}."


def _gaps(others: list[Arm], gaps: list[Difference]) -> list[str]:
    if len(gaps) > NAMED and all(gap.verdict is Verdict.ONE_SEED for gap in gaps):
        return []  # the table says as much
    lines = [f"{other.name} against it: {gap:+}, {gap.verdict}." for other, gap in zip(others, gaps)]
    if len(lines) <= _MOST_GAPS:
        return lines
    return [*lines[:_MOST_GAPS], f"The table has {counted(len(lines) - _MOST_GAPS, 'more setting')}."]


def _against_best(study: Study, best: Arm, others: list[Arm]) -> Iterator[str]:
    gaps = [study.difference(other, best) for other in others]
    beaten = sum(gap.verdict is Verdict.DIFFERENT for gap in gaps)
    if beaten == len(others):
        answer = "It is better than every other setting, beyond noise."
    elif beaten:
        answer = f"It is better than {beaten} of the {len(others)} other settings, and not shown to beat the rest."
    elif all(gap.verdict is Verdict.ONE_SEED for gap in gaps):
        answer = "That may be luck: it takes two seeds or more to tell."
    else:
        answer = "That may be luck: these runs do not show that it beats any other setting."
    extreme = "Lowest" if study.score.lower_is_better else "Highest"
    yield f"{extreme} {study.score.title}: {best.name}, {best.estimate(study.metric)} on the {best.scored_on}. {answer}"
    yield from _gaps(others, gaps)


def _against_first(study: Study, first: Arm, others: list[Arm]) -> Iterator[str]:
    gaps = [study.difference(other, first) for other in others]
    differing = sum(gap.verdict is Verdict.DIFFERENT for gap in gaps)
    if differing == len(others):
        answer = "It differs from every other setting, beyond noise."
    elif differing:
        answer = f"It differs from {differing} of the {len(others)} other settings, beyond noise."
    else:
        answer = "These runs do not show that any other setting is better or worse."
    yield f"{study.score.title} of {first.name}: {first.estimate(study.metric)} on the {first.scored_on}. {answer}"
    yield from _gaps(others, gaps)


def _on_test_split(study: Study, best: Arm) -> Iterator[str]:
    if estimate := best.estimate(f"test_{study.metric}"):
        size = max((result.test_size for result in best.finished), key=lambda size: size.independent or 0)
        line = f"On the test split ({size}), which had no part in the choice, “{best.name}” scores {estimate}"
        line += " over seeds." if estimate.margin else "."
        if margin := sampling_margin(Scores(best.by_seed(f"test_{study.metric}"), size.independent), study.metric):
            line += f" That split's size alone makes the score uncertain by about ± {margin:.2g}."
        yield line
        if any(result.config.continual.tasks for result in best.results if result.config):
            yield "The test score's prototypes are from all training samples, not the exemplars."
    elif any(result.test_scores == {} for result in best.results):
        yield f"{best.name} has no test score: the data has no test split with answers."
    elif study.is_comparison:
        yield f"To test {best.name}, if the data has a test split: moco eval {best.results[0].folder.path} {SPLIT}=test"
    elif len(study.results) > 1:
        yield f"{best.name} has no test score yet. `moco sweep` takes it once every trial has ended."


def _answer(study: Study) -> list[str]:
    if not study.metric:
        return ["No quality metric has been measured, so nothing is ranked. Loss cannot rank runs."]
    lines = [] if study.rankings else ["There is no final score yet."]
    for first, *others in study.rankings:
        if not others:
            lines += _alone(study, first)
        elif first.can_be_chosen:
            lines += _against_best(study, first, others)
        else:
            lines += _against_first(study, first, others)
        if first.can_be_chosen:
            lines += _on_test_split(study, first)
    return lines


def _lacking(study: Study, metric: str) -> str:
    """The finished runs without this score."""
    lacking = [result for result in study.results if result.summary and metric not in result.summary]
    having = {result.origin for result in study.results if metric in result.summary}
    names = [result.name if result.origin in having else result.origin for result in lacking]
    return some(list(dict.fromkeys(names)), NAMED) if having else ""


def _ranking_caveats(study: Study) -> Iterator[str]:
    leaders = [ranking[0] for ranking in study.rankings]
    if study.named_metric and study.named_metric != study.metric:
        lacking = _lacking(study, study.named_metric)
        yield f"{study.named_metric} was not measured{f' for {lacking}' if lacking else ''}, so {study.metric} ranks."
    if lacking := _lacking(study, study.metric):
        yield f"Not ranked, for lack of {study.metric}: {lacking}."
    if any(len(ranking) > 1 and not ranking[0].can_be_chosen for ranking in study.rankings):
        yield f"No setting is chosen on the test split. To choose one, sweep with {SPLIT}=validation."
    if len({arm.uses_labels for arm in leaders}) > 1:
        yield "Runs that used labels are ranked apart from those that did not."
    if len({arm.split for arm in leaders}) > 1:
        yield "Scores from different splits are not compared."
    for where in dict.fromkeys(arm.scored_on for arm in leaders):
        if margin := study.sampling_margin(where):
            yield f"The size of the {where} alone makes a score uncertain by about ± {margin:.2g}, whatever the seeds."
        else:
            yield f"The noise from the size of the {where} is unknown, so any ± counts seeds alone."
    if any(result.size.recordings for result in study.results):
        yield "Windows of one recording are not independent, so margins count recordings."
    for key in dict.fromkeys(change.key for change in study.changes):
        if all(change.had_no_effect(study.metric) for change in study.changes if change.key == key):
            yield f"{key} had no effect: each seed gave the same losses and scores for all its values."


def _unequal_work(trained: list[Result]) -> Iterator[str]:
    summaries = [result.summary for result in trained]
    conditions = {
        "batch size": {summary["batch_size"] for summary in summaries},
        "steps": {summary["steps"] for summary in summaries},
        "encoding cost": {round(summary.get("encodings_per_sample", 0), 1) for summary in summaries},
        "data": {(result.data, result.split) for result in trained},
    }
    if unequal := [name for name, found in conditions.items() if len(found) > 1]:
        yield f"The compared trials differ in {listed(unequal)}, so they did not do equal work."
    if len({(summary.get("device"), summary.get("processes")) for summary in summaries}) > 1:
        yield "The compared trials ran on different devices or numbers of them, which their times reflect."


def _unequal_choices(trained: list[Result]) -> Iterator[str]:
    """A rule may follow a setting that was varied, and then be the real cause of a gap."""
    chosen = defaultdict(set)
    for result in trained:
        settings = settings_of(result.config) if result.config else {}
        for key in result.folder.chosen():
            chosen[key].add(repr(settings.get(key)))
    if unequal := [key for key, values in chosen.items() if len(values) > 1 and key != "train.steps"]:
        yield f"The runs chose different values for {listed(unequal)}. Set those to compare the rest alone."


def _caveats(study: Study) -> list[str]:
    finished = [result for result in study.results if result.summary]
    lines = list(_ranking_caveats(study)) if study.metric else []
    trained = [result for result in finished if not result.is_baseline]
    lines += [*_unequal_work(trained), *_unequal_choices(trained)]
    if any(result.folder.status in ("waiting", "unfinished") for result in study.results):
        lines.append(f"Finished so far: {len(finished)} of {len(study.results)}. Only finished runs count in tables.")
    return lines


def _logged_warnings(result: Result) -> Iterator[str]:
    """From a trial's log, but for those that are read from its rows."""
    path = result.folder.log_file
    lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    warned = (line.removeprefix(_WARNING) for line in lines if line.startswith(_WARNING))
    distinct = list(dict.fromkeys(line for line in warned if not line.startswith((ALARM, DECLINE, SHORTCUT))))
    if len(distinct) > _FROM_A_LOG:
        yield f"{path.name} has {len(distinct) - _FROM_A_LOG} more warnings."
    yield from distinct[-_FROM_A_LOG:]


def _own_warnings(result: Result, alone: bool) -> Iterator[str]:
    if result.folder.status == "failed":
        yield f"failed. {result.folder.failure_file.read_text('utf-8').strip()}"
    if collapse := describe_collapse(result.rows):
        yield f"{collapse if alone else collapse.partition(';')[0]}."  # trials that collapsed alike share a line
    scored = result.size.samples
    if result.config and (shortcut := Evaluations.of(result.config, result.rows, scored=scored).shortcut):
        yield shortcut
    if result.config and (decline := finished_decline(result.config, result.rows, result.summary)):
        yield decline if alone else "ended worse than the start."
    yield from _logged_warnings(result)


def _warnings(results: list[Result]) -> list[str]:
    """Each once, with the trials that it concerns."""
    concerned = defaultdict(list)
    for result in results:
        for line in _own_warnings(result, alone=len(results) == 1):
            concerned[line].append(result.name)
    lines = list(mismatches(results))
    if failures := _failures(results):
        lines.append(f"{failures}. Means and plots leave failed trials out.")
    for line, names in concerned.items():
        quoted = [f"“{name}”" if "," in name else name for name in names]
        who = "Every trial" if len(names) == len(results) > 1 else some(quoted, NAMED)
        lines.append(f"{who}: {line}" if who else line[0].upper() + line[1:])
    if any(describe_collapse(result.rows) for result in results):
        lines.append(f"After a collapse, low drift and a high gradient cosine are no sign of health. {ADVICE}")
    return lines


class Findings(NamedTuple):
    introduction: list[str]
    answer: list[str]
    caveats: list[str]
    warnings: list[str]
    is_ablation: bool

    @staticmethod
    def of(study: Study, manifest: Row) -> "Findings":
        """`manifest` is a single sweep's. An ablation's conclusion takes the place of the ranking."""
        ablation, introduction = manifest.get("conclusion"), _introduction(study, manifest.get("random", False))
        if ablation:
            answer = [*ablation, *(line for best in study.chosen for line in _on_test_split(study, best))]
        else:
            answer = _answer(study)
        return Findings(introduction, answer, _caveats(study), _warnings(study.results), bool(ablation))
