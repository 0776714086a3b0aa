import json

import pytest
import torch

import eaves
from eaves.cli import main, probes, timing
from eaves.cli.roofline import ceilings


@pytest.fixture(autouse=True)
def brief_measurements(monkeypatch):
    """These tests judge what is reported, never how fast anything is."""
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(timing, "BURST_SECONDS", 0)
    monkeypatch.setattr(probes, "LEAST_SECONDS", 1e-4)
    monkeypatch.setattr(ceilings, "MEMORY_BYTES", 1 << 22)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run_json(capsys):
    def run(command, *more, status=0):
        assert main([*command.split(), *map(str, more), "--json"]) == status
        report = json.loads(capsys.readouterr().out)
        assert (report["version"], report["command"], report["ok"]) == (1, command.split()[0], status == 0)
        return report

    return run


@pytest.fixture
def spoil_drop_in(monkeypatch):
    """Makes the drop-in return `change(right answer)`."""

    def spoil(change):
        right = eaves.scaled_dot_product_attention
        monkeypatch.setattr(eaves, "scaled_dot_product_attention", lambda *a, **k: change(right(*a, **k)))

    return spoil
