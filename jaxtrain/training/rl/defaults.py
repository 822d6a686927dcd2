"""The defaults of other sections that differ under `grpo`."""

from jaxtrain.core.types import Json


def with_rl_defaults(tree: Json) -> Json:
    """A config's tree, in which nothing judges a run by its loss, which is noise around 0."""
    tree = dict(tree)
    for name, key in {"faults": "loss_rise", "rollback": "spike_sigmas"}.items():
        if isinstance(section := tree.get(name), dict):
            tree[name] = {key: None} | section
    checkpoint = tree.get("checkpoint")
    if isinstance(checkpoint, dict) and isinstance(best := checkpoint.get("keep_best"), dict):
        best = {"metric": "eval_reward"} | best
        mode = {"mode": "max"} if "reward" in str(best["metric"]) else {}
        tree["checkpoint"] = checkpoint | {"keep_best": mode | best}
    return tree
