"""Stands in for a run, without JAX: `fake_recipe.py FOLDER PLAN...`.

There is one plan for each attempt, and the last repeats. A plan is Python, with the names below.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

folder, plans = Path(sys.argv[1]), sys.argv[2:]
me, count = int(os.environ["JAX_PROCESS_ID"]), int(os.environ["JAX_NUM_PROCESSES"])
attempt = len(list(folder.glob(f"env-*-{me}")))

# As JAX prints them when a peer is killed.
GLOO = (
    "UNKNOWN: Gloo AllGather failed: [external/gloo/transport/tcp/pair.cc:547] "
    "Connection closed by peer [127.0.0.1]:12175"
)
COORDINATION = (
    "E1225 14:06:35.591248    4249 coordination_service_agent.cc:288] Polled an error from "
    "coordination service (this can be an error from this or another task).\n"
    "F1225 14:06:35.591264    4249 client.h:86] Terminating process because the JAX distributed "
    "service detected fatal errors.\n*** Check failure stack trace: ***"
)


def meet(name):
    """Waits until every process has come here."""
    (folder / f"{name}-{attempt}-{me}").touch()
    while len(list(folder.glob(f"{name}-{attempt}-*"))) < count:
        time.sleep(0.005)


def fail(code, message=None):
    if message:
        print(message, file=sys.stderr)
    os._exit(code)


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def hang():
    meet("ready")
    time.sleep(300)


def train(save_seconds=0.2):
    """Until any process is signalled. Then all save, process 0 the most slowly, and stop."""

    def note(number, _):
        with (folder / "signals").open("a") as file:
            print(number, file=file)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, note)
    (folder / "signals").touch()
    meet("ready")
    while not (numbers := (folder / "signals").read_text().split()):
        time.sleep(0.005)
    time.sleep(save_seconds * (2 if me == 0 else 1))
    (folder / f"saved-{me}").touch()
    fail(128 + int(numbers[0]), "error: stopped after a save")


def spawn(**options):
    helper = subprocess.Popen(["sleep", "300"], **options)
    (folder / f"helper-{helper.pid}").touch()


(folder / f"env-{attempt}-{me}").write_text(json.dumps(dict(os.environ)))
meet("started")
exec(plans[min(attempt, len(plans) - 1)])
