"""Whether runs read the same data: by their fingerprints where those can be compared, and else by their settings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from moco.config.identity import experiment, short_hash
from moco.config.parse import Settings
from moco.config.schema import Config
from moco.data.notices import some
from moco.errors import MocoError
from moco.runs.folder import Row

FINGERPRINT = "data_fingerprint"
NAMED = 3  # trials in one message
_AFTER_READING = ("data.held_out", "data.limit", "data.size")  # these leave a fingerprint alone


def data_settings(config: Config, ignored: Sequence[str] = ()) -> str:
    """Equal for trials that are told to read the same samples."""
    sections = ("data.", "columns.", f"{config.data.name}.")
    settings = experiment(config)
    return repr({key: value for key, value in settings.items() if key.startswith(sections) and key not in ignored})


def data_name(config: Config) -> str:
    return config.data.root or config.data.name


def names_other_data(overrides: Settings) -> bool:
    return bool(overrides.keys() & {"data.root", "data.name", "data.files"})


def scheme(fingerprint: str) -> str:
    """Its prefix, such as v3, which is empty in format 2. Fingerprints of two schemes differ for the same data."""
    return fingerprint.rpartition("-")[0]


def data_identities(runs: Sequence[tuple[Config, Row]]) -> list[str]:
    """For each run's settings and summary, a name that is equal where the data is, wherever it lies."""
    sources = [data_settings(config, _AFTER_READING) for config, _ in runs]
    fingerprints = [summary.get(FINGERPRINT) or "" for _, summary in runs]
    seen: dict[str, set[str]] = defaultdict(set)
    for source, fingerprint in zip(sources, fingerprints):
        if fingerprint:
            seen[source].add(fingerprint)
    newest: dict[str, str] = {}
    for found in seen.values():
        if len(set(map(scheme, found))) == len(found) > 1:  # one of each scheme, so nothing says that it changed
            newest |= dict.fromkeys(found, max(found, key=scheme))
    guessed = [own or max(seen[source], default=short_hash(source)) for source, own in zip(sources, fingerprints)]
    return [newest.get(fingerprint, fingerprint) for fingerprint in guessed]


def require_same_data(trials: Iterable[tuple[str, Config, Row]]) -> None:
    """Each trial is its name, settings and summary. A summary from format 1 has no fingerprint to compare."""
    seen: dict[tuple[str, str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, config, summary in trials:
        if fingerprint := summary.get(FINGERPRINT):
            seen[data_name(config), data_settings(config), scheme(fingerprint)][fingerprint].append(name)
    for (data, _, _), versions in seen.items():
        if len(versions) > 1:
            sides = "".join(f"  data {fingerprint}: {some(names, NAMED)}\n" for fingerprint, names in versions.items())
            raise MocoError(
                f"The data in {data} changed between these trials, so they cannot be compared:"
                f"\n{sides}Remove the folders of those on the wrong data, and run the sweep again."
            )
