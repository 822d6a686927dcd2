"""Joins a vision tower to a text model with a new projector, and trains it in stages.

As in LLaVA-OneVision-1.5, the projector first learns alone from captions, and then the config
itself is trained. Launch it once on each host, or once for each GPU, and again to resume it:

    python recipes/join.py smollm2-siglip data.train=chats.jsonl --captions captions.jsonl

`model.pretrained` names the text model, and `model.vision.pretrained` the model with the tower.
"""

import argparse
import json
import shlex
import sys

import jaxtrain
import jax
from jax.experimental.multihost_utils import process_allgather

ALIGN = [
    *("train.freeze=[tower, text]", "optimizer.lr=1e-3", "optimizer.groups=[]"),
    # These are the last stage's own.
    *("lora=null", "precision.frozen=null", "data.eval=null"),
    *("checkpoint.dir=null", "checkpoint.keep_best=null", "averaging=null", "profile=null"),
]
"""How the first stage differs from the config. Add to it, as with `train.batch_size=256`."""


def train(config: jaxtrain.Config) -> jaxtrain.Run:
    """Trains one stage to its end, from wherever it had got to."""
    with jaxtrain.open_run(config) as run:
        step = jaxtrain.build_step(run.config, run.mesh)
        # The published weights, those of `run.start_from`, or the stage's newest checkpoint.
        state = run.state(step)
        jaxtrain.fit(step, state, run.progress, run.batches(step), run.hooks(step))
    if jax.process_index() == 0:
        print(run.summary(), flush=True)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("config", help="a YAML file, or the name of a bundled config")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--captions", required=True, help="the first stage's data.train")
    parser.add_argument("--cpu-devices", type=int, metavar="N", help="emulate N devices")
    args = parser.parse_intermixed_args()

    def stage(*overrides: str) -> jaxtrain.Config:
        return jaxtrain.load_config(args.config, [*args.overrides, *overrides])

    last = stage()
    folder = json.dumps(last.run.dir.rstrip("/") + "-align", ensure_ascii=False)
    jaxtrain.start_process(args.cpu_devices)
    aligned = train(stage(*ALIGN, f"run.dir={folder}", f"data.train={args.captions}"))
    # A run that is in its last step does not stop for a signal, which any process may have had.
    if number := int(process_allgather(aligned.stop_signal).max()):
        print("Stopped between the stages; the same command goes on from there", file=sys.stderr)
        raise SystemExit(128 + number)

    # A stage takes the weights and the step of the one before, and a new optimizer and schedule.
    steps = {
        "train.steps": last.train.steps,
        "averaging.start": last.averaging and last.averaging.start,
        "profile.start": last.profile and last.profile.start,
    }
    later = (f"{key}={at + (aligned.config.train.steps or 0)}" for key, at in steps.items() if at)
    train(stage(f"run.start_from={folder}", *later))
    if jax.process_index() == 0:
        print(f"jaxtrain export {shlex.quote(last.run.dir)} OUT_DIR")


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        main()
