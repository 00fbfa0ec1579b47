"""`torch.compile` that gives way to the plain function where it fails."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from moco.errors import first_line
from moco.system.private import backward_compiled_at_once

log = logging.getLogger("moco")


class Compiled:
    def __init__(self, function: Callable[..., Any], what: str) -> None:
        self.plain, self.what = function, what
        self.fast: Callable[..., Any] | None = torch.compile(function, dynamic=False)

    def __call__(self, *arguments: Any) -> Any:
        if self.fast is not None:
            try:
                with backward_compiled_at_once():
                    return self.fast(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a fault of the function itself comes up again below
                log.warning("Compiling %s failed, so it runs uncompiled: %s", self.what, first_line(error))
                self.fast = None
        return self.plain(*arguments)
