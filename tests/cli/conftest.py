import json

import pytest
import torch

import eaves
from eaves._bench import peers, probes, timing
from eaves._bench.peers.flex import Flex
from eaves._bench.roofline import ceilings, checks
from eaves.cli import main


@pytest.fixture(autouse=True)
def brief_measurements(monkeypatch):
    """These tests judge what is reported, never how fast anything is."""
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(timing, "BURST_SECONDS", 0)
    monkeypatch.setattr(probes, "LEAST_SECONDS", 1e-4)
    monkeypatch.setattr(ceilings, "MEMORY_BYTES", 1 << 22)
    monkeypatch.setattr(probes, "_LEAST_READ_BYTES", 0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def flex_form(monkeypatch):
    """FlexAttention takes many seconds to compile, so it runs only where a test calls this."""
    forms = peers.PEERS[0].forms
    compiled = {name: form for name, form in forms.items() if isinstance(form, Flex)}
    for name in compiled:
        monkeypatch.delitem(forms, name)
    return lambda: forms.update(compiled)


@pytest.fixture
def trusted_figures(monkeypatch):
    """Brief measurements are too noisy for the roofline's checks, which have tests of their own."""
    monkeypatch.setattr(checks, "LEAST_CORE_SHARE", 0)
    monkeypatch.setattr(checks, "of_machine", lambda *_: [])
    monkeypatch.setattr(checks, "of_workload", lambda *_: [])


@pytest.fixture
def numpy_workers(monkeypatch, tmp_path_factory):
    """Workers that find no torch pass NumPy arrays, and start in a tenth of the time."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", str(folder))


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
