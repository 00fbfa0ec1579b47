import sys

import pytest

from moco.config import plugins, registry


@pytest.fixture(autouse=True)
def forgotten(monkeypatch):
    """Returns a function that forgets every foreign part, as a new process would."""
    shipped = dict(registry._PARTS)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def forget():
        monkeypatch.setattr(registry, "_PARTS", dict(shipped))
        monkeypatch.setattr(plugins, "_LOADED", {})

    forget()
    return forget
