"""What runs warned of, which would otherwise stay in the logs of a sweep's trials."""

from collections import defaultdict
from collections.abc import Iterator

from moco.data.notices import some
from moco.runs.collapse import ADVICE, ALARM, describe_collapse
from moco.studies.report.gathering import mismatches
from moco.studies.report.results import Result
from moco.studies.same_data import NAMED

_PREFIX = "Warning: "
_FROM_A_LOG = 5  # the last so many, since a count of skipped files follows their names


def _logged(result: Result) -> Iterator[str]:
    path = result.folder.log_file
    lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    warned = (line.removeprefix(_PREFIX) for line in lines if line.startswith(_PREFIX))
    distinct = list(dict.fromkeys(line for line in warned if not line.startswith(ALARM)))
    if len(distinct) > _FROM_A_LOG:
        yield f"{path.name} has {len(distinct) - _FROM_A_LOG} more warnings."
    yield from distinct[-_FROM_A_LOG:]


def warnings(results: list[Result]) -> list[str]:
    """Each once, with the trials that it concerns. Collapse is read from the rows, so it needs no log."""
    collapsed, logged = defaultdict(list), defaultdict(list)
    for result in results:
        if collapse := describe_collapse(result.rows):
            collapsed[f"{collapse}."].append(result)
        for line in _logged(result):
            logged[line].append(result)

    def sentences(found: dict[str, list[Result]]) -> Iterator[str]:
        for line, concerned in found.items():
            names = [result.name or "This run" for result in concerned]
            yield f"{'Every trial' if len(names) == len(results) > 1 else some(names, NAMED)}: {line}"

    advice = [f"After a collapse, low drift and a high gradient cosine are no sign of health. {ADVICE}"]
    return [*mismatches(results), *sentences(collapsed), *advice * bool(collapsed), *sentences(logged)]
