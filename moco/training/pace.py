"""Throughput of training steps alone: evaluation, checkpoints and warm-up are left out."""

from dataclasses import dataclass

_WARM_UP_STEPS = 5  # of each launch


@dataclass
class Pace:
    seconds: float = 0.0
    warm_seconds: float = 0.0
    warm_samples: int = 0
    samples: int = 0

    def __post_init__(self) -> None:
        self._steps = 0
        self._window, self._waited = (0, 0.0), 0.0  # samples and seconds since the last row, and the wait until then

    def add(self, samples: int, seconds: float) -> None:
        self._steps += 1
        self.samples, self.seconds = self.samples + samples, self.seconds + seconds
        if self._steps > _WARM_UP_STEPS:
            self.warm_samples, self.warm_seconds = self.warm_samples + samples, self.warm_seconds + seconds
        self._window = (self._window[0] + samples, self._window[1] + seconds)

    def since_last_row(self, waited_in_all: float) -> dict[str, float]:
        (samples, seconds), self._window = self._window, (0, 0.0)
        waited, self._waited = waited_in_all - self._waited, waited_in_all
        return {"samples_per_second": samples / seconds, "data_wait": waited / seconds, "train_seconds": self.seconds}

    def overall(self) -> dict[str, float]:
        rate = self.warm_samples / self.warm_seconds if self.warm_samples else self.samples / self.seconds
        return {"samples_per_second": rate, "train_seconds": self.seconds}
