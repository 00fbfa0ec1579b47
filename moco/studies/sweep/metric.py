"""The score that a sweep file names."""

from collections.abc import Sequence

from moco.config.parse import from_words, read_yaml
from moco.config.schema import Config
from moco.errors import MocoError
from moco.studies.naming import quality
from moco.studies.sweep.grid import find_file


def named_metric(first: str | None, words: Sequence[str], configs: Sequence[Config]) -> str | None:
    """The sweep file's `metric`, once it is sure to rank these trials. `first` and `words` are the command line's."""
    path = find_file(first)
    spec = read_yaml(path).get("metric")
    if spec is None:
        return None
    if not isinstance(spec, dict) or not isinstance(spec.get("name"), str):
        raise MocoError(f"{path}: `metric` needs a name, as in `metric: {{name: knn, goal: maximize}}`.")
    name = spec["name"]
    if name not in quality():
        raise MocoError(f"{path}: metric {name} cannot rank trials. Choose a quality score: {', '.join(quality())}.")
    if str(spec.get("goal", "maximize")).lower() != "maximize":
        raise MocoError(f"{path}: higher is better for {name}, so its goal cannot be {spec['goal']}. Use maximize.")
    sources = quality()[name].sources
    if any(source in config.eval.metrics for config in configs for source in sources):
        return name
    if from_words(words).keys() & {"recipe", "variant", "eval.metrics"}:
        return None  # the command line wins, as when a study is run on another kind of data
    raise MocoError(f"{path}: no trial measures its metric, {name}. Add {' or '.join(sources)} to eval.metrics.")
