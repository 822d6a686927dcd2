"""Fine-tunes a published model, and shows its reply before and after. Copy it and change any part.

Launch it once on each host, or once for each GPU:

    python recipes/finetune.py smollm2-lora data.train=conversations.jsonl [key=value ...]
"""

import argparse
import shlex

import jax

import jaxtrain


def say(heading: str, text: str | None) -> None:
    if text and jax.process_index() == 0:
        print(f"{heading}:\n{text}\n", flush=True)


def finetune(name: str, overrides: list[str], cpu_devices: int | None) -> None:
    # `model.pretrained` brings the model's shape, its tokenizer and its chat template.
    config = jaxtrain.load_config(name, overrides)
    jaxtrain.start_process(cpu_devices)

    with jaxtrain.open_run(config) as run:
        # Adds the `lora` section's adapters. Pass `objective=` for a loss of your own.
        step = jaxtrain.build_step(run.config, run.mesh)
        # Streams the published weights into their shards, or restores the newest checkpoint.
        state = run.state(step)
        say(f"At step {run.progress.step}", run.sample(step, state))
        state = jaxtrain.fit(step, state, run.progress, run.batches(step), run.hooks(step))

    say("At the end", run.sample(step, state))
    say("Result", f"{run.summary()}\njaxtrain export {shlex.quote(config.run.dir)} OUT_DIR")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune a published model.")
    parser.add_argument("config", help="a YAML file, or smollm2-sft, smollm2-lora or smollm2-dpo")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--cpu-devices", type=int, metavar="N", help="emulate N devices")
    args = parser.parse_intermixed_args()
    with jaxtrain.exit_on_error():
        finetune(args.config, args.overrides, args.cpu_devices)
