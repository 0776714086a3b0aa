"""The roofline's ceilings, and the roof that it finds for each loop."""

import numpy as np
import pytest

import eaves
from eaves import _native
from eaves._bench.roofline import caches
from eaves._bench.roofline.caches import Cache, Caches
from eaves._bench.roofline.ceilings import Ceilings, for_threads, measure_ceilings
from eaves._bench.roofline.loops import Profile, with_roofs
from eaves._bench.workloads import WORKLOADS
from eaves.cli.roofline import findings

K, M = 1 << 10, 1 << 20
ROOFS = Ceilings(2, {"scalar": 10, "f32": 100, "int16": 200}, {"L1": 400, "L2": 100, "memory": 10}, {})
THREE_LEVELS = Caches([Cache("L1", 32 * K, 4), Cache("L2", 512 * K, 4), Cache("L3", 32 * M, 1)], "system")
TOTALS = [
    ("pack", 4.0, 1e9, 1e10, 1e10),
    ("QK", 2.0, 1e11, 0, 1e10),
    ("softmax", 1.0, 1e10, 0, 1e9),
    ("merge", 1.0, 1e9, 1e8, 1e11),
]


def test_the_slowest_of_three_roofs_binds():
    loops = with_roofs(TOTALS, ROOFS, "int16", "memory")
    assert [loop.roof for loop in loops] == ["memory", "int16", "f32", "L1"]
    assert [loop.share for loop in loops] == [0.5, 0.25, 0.125, 0.125]
    assert [loop.roof_share for loop in loops] == pytest.approx([0.5, 0.5, 0.2, 0.5])
    assert [loop.intensity for loop in loops] == pytest.approx([0.1, 10, 10, 0.01])
    assert [loop.left for loop in loops] == pytest.approx([0.25, 0.125, 0.1, 0.0625])
    assert with_roofs(TOTALS, ROOFS, "f32", "L2")[0].roof == "L2"


@pytest.mark.parametrize(
    ("compute", "roofs"),
    [("int8", ["int8", "int16", "f32"]), ("bf16x3", ["bf16x3", "bf16x3", "f32"]), ("bf16", ["bf16"] * 3)],
)
def test_each_product_is_held_to_the_peak_of_its_own_type(compute, roofs):
    ceilings = Ceilings(2, dict.fromkeys(["f32", *roofs], 100), ROOFS.gigabytes_per_second, {})
    totals = [(name, 1.0, 1e10, 0, 1) for name in ("QK", "PV", "dK")]
    assert [loop.roof for loop in with_roofs(totals, ceilings, compute, "memory")] == roofs


def test_the_verdict_names_the_roof_what_is_left_and_the_cost_of_the_timers():
    loops = with_roofs(TOTALS, ROOFS, "int16", "memory")
    verdict = findings.verdict(Profile(WORKLOADS["small"], ROOFS, "memory", 5.0, 4.0, loops))
    assert "pack takes the most time, 50%: memory bandwidth binds it, and it reaches 50%" in verdict
    assert "54% of their time would go, the most in pack" in verdict
    assert "20% of the call is set-up" in verdict
    assert "slowed the call by 25.0%" in verdict


def test_a_loop_above_its_roof_has_nothing_left_and_is_pointed_out():
    (loop,) = with_roofs([("pack", 1.0, 1e9, 1e10, 0)], ROOFS, "f32", "memory")
    assert (loop.roof_share, loop.left) == (pytest.approx(2), 0)
    assert "Above the roof: pack" in findings.verdict(Profile(WORKLOADS["small"], ROOFS, "L2", 1, 1, [loop]))


def test_a_call_on_some_threads_gets_their_ceilings():
    one, eight = Ceilings(1, {"f32": 10}, {"memory": 10}, {}), Ceilings(8, {"f32": 80}, {"memory": 20}, {})
    assert for_threads([one, eight], 1) is one
    assert for_threads([one, eight], 2) == Ceilings(2, {"f32": 20}, {"memory": 10}, {})


def test_timers_change_no_answer_and_count_the_products():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 64, 32), dtype=np.float32)
    out, loops = _native.profile(q, k, v, {}, True)
    np.testing.assert_array_equal(out, eaves.attention(q, k, v))
    operations = {loop[0]: loop[2] for loop in loops}
    assert operations["QK"] == operations["PV"] == 2 * 2 * 64 * 64 * 32
    assert _native.profile(q, k, v, {}, False)[1] == []


def test_timers_cover_the_backward_pass():
    q, k, v, *gradients = np.random.default_rng(0).standard_normal((6, 1, 2, 64, 32), dtype=np.float32)
    out, loops = _native.profile(q, k, v, {}, True, gradients)
    operations, each = {loop[0]: loop[2] for loop in loops}, 2 * 2 * 64 * 64 * 32
    assert [operations[name] / each for name in ("QK", "PV", "dP", "dV", "dQ", "dK")] == [2, 1, 1, 1, 1, 1]
    # Each query's weights sum to one.
    np.testing.assert_allclose(gradients[2].sum(-2), out.sum(-2), atol=1e-4)


def test_linux_caches_count_shared_instances_once_and_skip_instructions(tmp_path):
    for cpu in range(4):
        pair = f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}"
        entries = [("Data", 1, "48K", cpu), ("Instruction", 1, "16K", cpu), ("Unified", 2, "2M", pair)]
        for index, entry in enumerate(entries):
            folder = tmp_path / f"cpu{cpu}/cache/index{index}"
            folder.mkdir(parents=True)
            for name, value in zip(("type", "level", "size", "shared_cpu_list"), entry, strict=True):
                (folder / name).write_text(f"{value}\n")
    assert caches.from_sysfs(tmp_path, range(4)) == [Cache("L1", 48 * K, 4), Cache("L2", 2 * M, 2)]
    assert caches.from_sysfs(tmp_path, [0, 1]) == [Cache("L1", 48 * K, 2), Cache("L2", 2 * M, 1)]


def test_a_level_that_the_cpu_lacks_is_left_out():
    levels = caches.from_sysctl(f"{1 << 33} {64 * K} {4 * M} 0 0\n8 1 4 0 0\n", 8)
    assert levels == [Cache("L1", 64 * K, 8), Cache("L2", 4 * M, 2)]
    (ceilings,) = measure_ceilings(Caches(levels, "system"), 1, 1)
    assert list(ceilings.gigabytes_per_second) == ["L1", "L2", "memory"]


def test_assumed_sizes_are_called_so(monkeypatch, tmp_path):
    monkeypatch.setattr(caches, "_CPUS", tmp_path)
    monkeypatch.setattr(caches, "from_sysctl", lambda *_: [])
    assert "ASSUMED: L1" in caches.find_caches().describe()


@pytest.mark.parametrize("threads", [1, 2, 4, 16])
def test_each_probe_reads_what_only_its_level_holds(threads):
    for level, size in THREE_LEVELS.working_sets(threads).items():
        assert {THREE_LEVELS.level_holding(x, threads) for x in (size * 2 // 3, size * 3 // 2)} == {level}
    assert THREE_LEVELS.level_holding(33 * M, threads) == "memory"
