import io
import json
import sys

import pytest

from jaxtrain.monitor.display import Display, log_to_stderr
from jaxtrain.monitor.metrics import MetricsFile
from jaxtrain.monitor.peak import peak_tflops


def test_resuming_drops_later_rows_and_a_torn_one_and_nan_is_null(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1, "loss": 0.1234567890123}\n{"step": 2}\n{"step": 3, "lo')
    MetricsFile(path, resumed_step=1).append({"step": 2, "loss": float("nan")})
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert rows == [{"step": 1, "loss": 0.1234567890123}, {"step": 2, "loss": None}]


def test_rows_that_no_checkpoint_backs_are_set_aside(tmp_path):
    for text in ('{"step": 1}\n[]\n', '{"step": 2}\n'):
        (tmp_path / "metrics.jsonl").write_text(text)
        MetricsFile(tmp_path / "metrics.jsonl", resumed_step=0)
    assert (tmp_path / "metrics.jsonl").read_text() == ""
    assert (tmp_path / "metrics.2.old").read_text() == text


def show_steps(**more):
    log_to_stderr(verbose=True)
    display = Display(steps=4000, every=3)
    for step in range(1, 5):
        row = {"step": step, "loss": 2, "step_seconds": 1, "tokens_per_second": 4096, "mfu": 0.4}
        display.show(row | more)
    display._bar and display._bar.refresh()
    display.close()


def test_a_log_file_gets_plain_lines(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    show_steps()
    assert capsys.readouterr().err.splitlines()[1:] == [
        "step    3/4000  loss 2.0000  4,096 tokens/s  MFU 40.0%  1:06:37 left"
    ]


@pytest.mark.parametrize(
    ("dropped", "shown"), [(0.0, ""), (0.125, "dropped 12.5%  "), (2e-5, "dropped 0.002%  ")]
)
def test_a_line_has_the_busiest_load_and_any_dropped_tokens(capsys, monkeypatch, dropped, shown):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    show_steps(max_load=1.5, dropped_tokens=dropped, idle_experts=0, expert_load=[[], [3, 1]])
    assert capsys.readouterr().err.splitlines() == [
        f"step    1/4000  loss 2.0000  max load 1.50  {shown}after 1.0 s, with compilation",
        f"step    3/4000  loss 2.0000  max load 1.50  {shown}4,096 tokens/s  MFU 40.0%  "
        "1:06:37 left",
    ]


def test_a_terminal_also_sees_the_steps_between_lines(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    show_steps()
    assert "step    4/4000" in terminal.getvalue()


def test_peak_rates_tell_variants_apart():
    assert peak_tflops("NVIDIA H100 80GB HBM3", "bfloat16") == 989
    assert peak_tflops("NVIDIA H100 PCIe", "float32") == 378
    assert peak_tflops("NVIDIA A100-SXM4-80GB", "bfloat16") == 312
    assert peak_tflops("NVIDIA GH200 480GB", "bfloat16") == 989
    assert peak_tflops("NVIDIA GB200", "bfloat16") == 2500
    for other in ("cpu", "NVIDIA RTX A1000", "NVIDIA RTX A1000 6GB Laptop GPU", "NVIDIA H20"):
        assert peak_tflops(other, "float32") is None


def test_the_reward_is_the_headline_of_grpo_and_of_no_other_objective(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    shared = {"reward": 0.25, "entropy": 1.5, "kl": 0.1}
    show_steps(**shared)
    assert "  loss 2.0000  4,096 tokens/s" in capsys.readouterr().err
    show_steps(**shared, reward_failures=0, no_signal=0.5, completion_tokens=31.6, truncated=0.25)
    assert capsys.readouterr().err.splitlines()[1] == (
        "step    3/4000  reward 0.2500  length 32  entropy 1.50  no signal 50%  cut off 25%  "
        "1 s/step  1:06:37 left"
    )
