"""Refuses a reward model where a language model is needed, and the reverse."""

from jaxtrain.config.schema import Config
from jaxtrain.core.errors import UserError


def check_head(config: Config) -> None:
    objective = config.train.objective
    if not config.is_decoder:
        if objective == "reward":
            raise UserError(
                "train.objective=reward gives a built-in language model a new head, and "
                f"model.family={config.model.family} is none; name a loss of your own"
            )
        return
    if not (model := config.decoder).head:
        return
    if objective != "reward":
        raise UserError(
            "this is a reward model, which predicts no token (model.head=score), and "
            f"train.objective={objective} needs a language model; name one, or set "
            "train.objective=reward"
        )
    of_tokens = {
        "the sample section": config.sample,
        "eval.tasks": config.eval.tasks,
        "model.mtp_layers": getattr(model, "mtp_layers", 0),
        "train.cross_entropy": config.train.cross_entropy != "auto",
    }
    if key := next((key for key, is_set in of_tokens.items() if is_set), None):
        raise UserError(
            f"{key} is for a model that predicts tokens, and under train.objective=reward it "
            "gives a score; leave that out"
        )
