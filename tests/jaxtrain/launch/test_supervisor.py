"""The launcher as a real process, over recipes that import no JAX."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.launcher import ROOT, wait_until


def only(index, action):
    """A plan in which the other processes wait for ever."""
    return f"if me == {index}: {action}\ntime.sleep(300)"


def test_results_are_untagged_and_logs_are_tagged_whatever_their_bytes(fake):
    run = fake(r"os.write(1, b'out\xff\r\nend'); os.write(2, b'log\xff\nerror: harmless')")
    assert run.finish() == b"out\xff\r\nend"
    assert sorted(run.log.splitlines()[1:]) == [
        *("[0] error: harmless", r"[0] log\xff"),
        *("[1] end", "[1] error: harmless", r"[1] log\xff", r"[1] out\xff"),
    ]


def test_a_killed_process_restarts_the_group_on_a_new_port(fake):
    run = fake("hang()", "pass", flags="--cpu-devices 3")
    victim = run.ready()[1]
    os.kill(victim, signal.SIGKILL)
    run.finish(seconds=10)
    assert f"launch: noticed that process 1 (pid {victim}) was killed by SIGKILL" in run.log
    assert run.variable("JAX_PROCESS_ID", 1) == ["0", "1"]
    assert run.variable("JAX_NUM_CPU_DEVICES", 1) == ["3", "3"]
    (first,), (second,) = (set(run.variable("JAX_COORDINATOR_ADDRESS", n)) for n in (0, 1))
    assert first != second and first.startswith("127.0.0.1:")


def test_restarts_are_bounded_and_an_error_in_all_is_shown_once_for_each(fake):
    run = fake("1 / 0", flags="--max-restarts 2 --backoff 0.01")
    run.finish(code=1)
    assert len(run.attempts) == run.log.count("] ZeroDivisionError") == 3
    assert "restart 2 of 2 in 0.02 s" in run.log
    assert run.log.splitlines()[-1].startswith("error: gave up after 2 restart(s)")


def test_the_process_at_fault_is_shown_first_though_its_peers_die_before_it(fake):
    plan = """
if me == 1:
    sys.excepthook = lambda *e: (sys.__excepthook__(*e), meet("raised"), time.sleep(0.4))
    raise KeyError("the real cause")
meet("raised")
fail(134, COORDINATION) if me == 0 else None
raise ValueError(GLOO)
"""
    run = fake(plan, flags="--processes 3 --max-restarts 0")
    run.finish(code=1)
    assert "launch: the cause: process 1 " in run.log
    tagged = [line for line in run.log.splitlines() if line.startswith("[")]
    assert all(line.startswith("[1] ") for line in tagged)
    assert tagged[-1] == "[1] KeyError: 'the real cause'"
    assert "the loss of a peer, in process 0, 2" in run.log


def test_a_frozen_process_is_blamed_and_not_the_watchdog_that_found_it(fake):
    plan = """
(folder / f"pid{me}").write_text(str(os.getpid())); meet("known")
if me == 1: time.sleep(300)
os.kill(int((folder / "pid1").read_text()), signal.SIGSTOP); time.sleep(0.3)
fail(1, "error: no progress")
"""
    run = fake(plan, "pass")
    run.finish()
    assert f"the cause: process 1 (pid {run.attempts[0][1]}) was frozen" in run.log
    assert "[0] error: no progress" in run.log


@pytest.mark.parametrize(
    "plan",
    [
        "print('error: no such key', file=sys.stderr); meet('said'); fail(2)",
        only(1, "fail(2, 'error: no such key')"),
        "time.sleep(me / 4); fail(*[(134, COORDINATION), (2, 'error: no such key')][me])",
        "time.sleep(me / 4); fail(2, f\"error: {'' if me else 'on process 1: '}no such key\")",
    ],
    ids=["all", "one", "a peer aborts first", "a peer repeats it"],
)
def test_a_mistake_is_shown_once_and_never_retried(fake, plan):
    run = fake(plan, flags="--min-processes 1")
    run.finish(code=2)
    assert len(run.attempts) == run.log.count("no such key") == 1
    assert run.log.endswith("] error: no such key\n")


def test_a_rollback_restarts_at_once_and_is_not_counted(fake):
    run = fake("fail(75)", "fail(75)", "pass", flags="--max-restarts 0 --backoff 300")
    run.finish()
    assert len(run.attempts) == 3


def test_a_slot_that_keeps_failing_is_dropped_and_the_rest_keep_their_gpus(
    fake, tmp_path, monkeypatch
):
    listing = "".join(f"GPU {n}: NVIDIA H100 80GB HBM3 (UUID: GPU-{n})\n" for n in range(8))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    plans = (only(1, "die()"), only(1, "die()"), "fail(3)", "pass")
    run = fake(*plans, flags="--processes 4 --min-processes 2")
    run.finish()
    a, b, c, d = (f"GPU-{n},GPU-{n + 1}" for n in (0, 2, 4, 6))
    found = [run.variable("CUDA_VISIBLE_DEVICES", attempt) for attempt in range(4)]
    assert found == [[a, b, c, d], [a, b, c, d], [a, c, d], [a, c]]
    assert run.variable("JAXTRAIN_FULL_PROCESSES", 1) == [None] * 4
    assert run.variable("JAXTRAIN_FULL_PROCESSES", 3) == ["4", "4"]


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGHUP, 143)]
)
def test_a_signal_is_passed_on_once_and_all_have_time_to_save(fake, tmp_path, number, code):
    run = fake("train()", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    os.kill(run.ready()[1], signal.SIGSTOP)
    os.killpg(run.process.pid, number)  # As a terminal does.
    run.finish(code)
    assert (tmp_path / "signals").read_text().split() == [str(code - 128)] * 2
    assert len(list(tmp_path.glob("saved-*"))) == 2
    assert len(run.attempts) == run.log.count("stopped after a save") == 1


@pytest.mark.parametrize(
    ("plan", "number", "saves"),
    [
        ("train()", signal.SIGTERM, 2),
        ("hang()", signal.SIGTERM, 0),
        ("signal.signal(2, lambda *_: fail(130, 'interrupted')); hang()", signal.SIGINT, 0),
    ],
    ids=["training", "starting", "interrupted"],
)
def test_a_signal_to_one_process_stops_the_run(fake, tmp_path, plan, number, saves):
    run = fake(plan)
    os.kill(run.ready()[1], number)
    run.finish(code=128 + number)
    assert len(run.attempts) == 1 and len(list(tmp_path.glob("saved-*"))) == saves


def test_a_second_ctrl_c_kills(fake):
    run = fake("train(300)")
    run.ready()
    run.process.send_signal(signal.SIGINT)
    wait_until(lambda: "launch: stopping" in run.log)
    run.process.send_signal(signal.SIGINT)
    run.finish(code=130)


def test_a_crash_during_a_stop_is_reported_and_not_retried(fake):
    run = fake("train(300)")
    victim = run.ready()[0]
    run.process.terminate()
    wait_until(lambda: "launch: stopping" in run.log)
    os.kill(victim, signal.SIGKILL)
    run.finish(code=1)
    assert len(run.attempts) == 1 and "may not have saved" in run.log


def test_a_signal_ends_the_back_off(fake):
    run = fake("fail(1)", flags="--backoff 300")
    wait_until(lambda: "restart 1 of 5 in 300 s" in run.log)
    run.process.terminate()
    run.finish(code=143)
    assert len(run.attempts) == 1


@pytest.mark.parametrize("is_killed", [False, True])
def test_no_descendant_outlives_the_launcher(fake, tmp_path, is_killed):
    helpers = "spawn(env={}); spawn(start_new_session=True)"
    run = fake(f"{helpers}; hang()" if is_killed else helpers)
    if is_killed:
        os.kill(run.ready()[0], signal.SIGSTOP)
        os.killpg(run.process.pid, signal.SIGKILL)
    run.finish(code=-9 if is_killed else 0)
    assert len(list(tmp_path.glob("helper-*"))) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs PR_SET_PDEATHSIG")
def test_the_processes_die_with_the_launcher_even_without_its_guard(fake):
    run = fake("hang()")
    run.ready()
    token = run.variable("JAXTRAIN_ATTEMPT_ID")[0]
    os.kill(int(subprocess.check_output(["pgrep", "-f", token])), signal.SIGKILL)
    run.process.kill()
    run.finish(code=-9)


def test_a_reader_that_has_gone_does_not_end_the_run(fake):
    reader, writer = os.pipe()
    os.close(reader)
    run = fake("for _ in range(2000): print('x' * 99)", stdout=writer, stderr=writer)
    os.close(writer)
    run.finish()
    assert run.variable("JAX_PROCESS_ID", attempt=1) == []


def test_a_reader_that_is_stuck_does_not_hold_up_a_restart(fake):
    run = fake(only(0, "print('x' * 999_999); die()"), "pass")
    wait_until(lambda: len(run.attempts) == 2)
    assert len(run.finish()) == 1_000_000


def test_the_launcher_imports_no_jax():
    script = "import sys, jaxtrain.cli, jaxtrain.launch.supervisor; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
