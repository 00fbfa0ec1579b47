"""Trials with the same data settings must have read the same data."""

from collections import defaultdict
from collections.abc import Iterable

from moco.config.identity import experiment
from moco.config.schema import Config
from moco.data.notices import some
from moco.errors import MocoError
from moco.runs.folder import Row

FINGERPRINT = "data_fingerprint"
NAMED = 3  # trials in one message


def data_settings(config: Config) -> str:
    """Equal for trials that are told to read the same samples."""
    return repr(
        {
            key: value
            for key, value in experiment(config).items()
            if key.startswith(("data.", "columns.", f"{config.data.name}."))
        }
    )


def data_name(config: Config) -> str:
    return config.data.root or config.data.name


def require_same_data(trials: Iterable[tuple[str, Config, Row]]) -> None:
    """Each trial is its name, settings and summary. A summary from format 1 has no fingerprint to compare."""
    seen: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    configs = {}
    for name, config, summary in trials:
        if summary.get(FINGERPRINT):
            configs[settings := data_settings(config)] = config
            seen[settings][summary[FINGERPRINT]].append(name)
    for settings, versions in seen.items():
        if len(versions) > 1:
            sides = "".join(f"  data {fingerprint}: {some(names, NAMED)}\n" for fingerprint, names in versions.items())
            raise MocoError(
                f"The data in {data_name(configs[settings])} changed between these trials, so they cannot be compared:"
                f"\n{sides}Remove the folders of those on the wrong data, and run the sweep again."
            )
