"""Pre-trains a language model. Copy this file and change any part.

Launch it once on each host, or once for each GPU:

    python recipes/pretrain.py CONFIG [key=value ...]

`jaxtrain launch recipes/pretrain.py CONFIG --processes N` also restarts it when it fails.
"""

import argparse

import jax

import jaxtrain


def main() -> None:
    parser = argparse.ArgumentParser(description="Pre-train a language model.")
    parser.add_argument("config", help="a YAML file, or the name of a bundled config")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--cpu-devices", type=int, metavar="N", help="emulate N devices")
    args = parser.parse_intermixed_args()

    config = jaxtrain.load_config(args.config, args.overrides)
    jaxtrain.start_process(args.cpu_devices)

    # Builds the mesh, tokenises the data if need be, and finds where the run folder stands.
    with jaxtrain.open_run(config) as run:
        step = jaxtrain.build_step(
            run.config,
            run.mesh,
            model=run.config.model.build,  # from nnx.Rngs to a module
            optimizer=run.config.optimizer.build(),  # any Optax transformation
        )
        state = run.state(step)  # restored, or new
        batches = run.batches(step)  # from where the run stands
        hooks = run.hooks(step)  # logging, evaluation, checkpoints; add a jaxtrain.Hook of yours
        state = jaxtrain.fit(step, state, run.progress, batches, hooks)

    sample = run.sample(step, state)  # None, unless the config has that section
    if jax.process_index() == 0:
        print(run.summary(), *[sample] if sample else [], sep="\n\n")


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        main()
