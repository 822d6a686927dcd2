import io
import json
from collections import Counter

import pytest

from benchmarks import h100
from benchmarks.parts import Results, run_together
from tests.support import tiny


def rehearse(stage, folder):
    benchmark = tiny.launch(["-m", "benchmarks.h100", stage, "--tiny", "--out", folder], cwd=folder)
    tiny.finish(benchmark, seconds=9 * 60)
    rows = [json.loads(line) for line in (folder / f"{stage}.jsonl").read_text().splitlines()]
    parts = sum(len(wave.parts) for wave in h100.stages(tiny=True)[stage])
    assert [row["exit_code"] for row in rows if "exit_code" in row] == [0] * parts
    assert all(row["agrees"] for row in rows if "agrees" in row)
    return rows


@pytest.mark.torch
def test_the_correctness_stage_trains_resumes_generates_and_checks_each_kernel(tmp_path):
    rows = rehearse("correctness", tmp_path)
    assert Counter(row["part"] for row in rows if "agrees" in row) == {
        "training": 7,
        "attention correctness 1": 7,
        "cross entropy correctness": 1,
        "delta rule correctness": 1,
        "grouped matmul correctness": 4,
        "linear attention correctness": 1,
        "paged attention correctness": 1,
        "swiglu correctness": 1,
        "sanitizer": 1,
    }
    (kill,) = (row for row in rows if "killed_at" in row)
    assert kill["resumed_at"] == 20 < kill["killed_at"] and kill["same_bits"]
    assert sum("ran" in row for row in rows) == 7


@pytest.mark.torch
def test_the_speed_stage_races_profiles_and_repeats_a_step(tmp_path):
    rows = rehearse("speed", tmp_path)
    assert Counter(row["contestant"] for row in rows if "share_of_dense" in row) == dict.fromkeys(
        ["portable", "dense", "lax.ragged_dot", "torch"], 3
    )
    assert sum("forward_ms" in row for row in rows) == 3
    reads = {row["contestant"]: row["share_of_read"] for row in rows if "share_of_read" in row}
    assert reads["plain read"] == 1 and reads["portable"] > 0
    steps = {row["contestant"]: row for row in rows if "jaxtrain_speedup" in row}
    assert steps.keys() == {"jaxtrain", "torch.compile"}
    assert all(row["last_loss"] < row["first_loss"] for row in steps.values())
    assert [row["same_bits"] for row in rows if "same_bits" in row] == [True]
    assert any("dot" in name for row in rows for name in row.get("kernel_ms", ()))


@pytest.mark.torch
def test_the_memory_stage_offloads_and_times_the_rest(tmp_path):
    rows = rehearse("memory", tmp_path)
    assert sum("offload" in row for row in rows) == 3
    errors = [row["gradient_error"] for row in rows if "speed_over_bfloat16" in row]
    assert [0 < error < 0.2 for error in errors] == [False, True, True]
    assert sum("percent_overhead" in row for row in rows) == 1


@pytest.mark.torch
def test_the_variants_stage_runs_grpo_and_times_the_delta_rule_and_attention(tmp_path):
    rows = rehearse("variants", tmp_path)
    assert [row["agrees"] for row in rows if "sampler_gap" in row] == [True]
    assert sum("our_speedup" in row for row in rows) == 4
    assert sum("speed_over_portable" in row for row in rows) == 1
    assert sum("forward_ms" in row for row in rows) == 2


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["correctness", "speed"])
@pytest.mark.sweep("correctness", "speed")
def test_a_stages_part_with_pictures_runs(stage, tmp_path):
    parts = (part for wave in h100.stages(tiny=False)[stage] for part in wave.parts.values())
    (part,) = (each for each in parts if each[0] == "benchmarks.picture_kernels")
    tiny.finish(tiny.launch(["-m", *part, "--tiny"], cwd=tmp_path), seconds=9 * 60)


def test_a_part_that_hangs_is_ended_and_recorded_with_its_log():
    file, stuck = io.StringIO(), "import os, time; os.write(2, b'last words'); time.sleep(600)"
    assert not run_together({"stuck": ["timeit", stuck]}, 3, Results(file))
    ending = json.loads(file.getvalue())
    assert ending["timed_out"] and ending["log"] == "last words"


def test_a_part_that_ran_again_replaces_its_results_and_leaves_the_others(tmp_path):
    def collected(*rows):
        (tmp_path / "speed.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        h100.collect(tmp_path, tmp_path / "h100.json")
        parts = json.loads((tmp_path / "h100.json").read_text())["parts"]
        return {name: (part["card"], part["rows"]) for name, part in parts.items()}

    collected({"part": "machine", "card": "A"}, {"part": "x", "ms": 1}, {"part": "y", "ms": 2})
    found = collected({"part": "machine", "card": "B"}, {"part": "x", "ms": 3}, {"part": "x"})
    assert found == {"x": ("B", [{"ms": 3}, {}]), "y": ("A", [{"ms": 2}])}
