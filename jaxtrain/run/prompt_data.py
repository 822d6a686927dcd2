"""Opens the data of a run that samples its own completions."""

from jaxtrain.config import Config
from jaxtrain.core.errors import UserError
from jaxtrain.data.hf_datasets import Catalog, is_iterable
from jaxtrain.data.prompts.corpus import PromptCorpus, prepare_prompts
from jaxtrain.data.prompts.lengths import Room
from jaxtrain.data.resuming import Given, Record, as_recorded
from jaxtrain.run.vocab_checks import fit_length, fit_vocabulary, position_limit
from jaxtrain.training.rl.playing import opening_tokens


def sampled_tokens(config: Config) -> int | None:
    """The most tokens of a completion, or None if the run's data is more than prompts."""
    if config.grpo:
        return config.grpo.max_tokens
    return config.distill.max_tokens if config.distill and config.distill.on_policy == 1 else None


def read_prompts(config: Config, record: Record, origin: Record, given: Given) -> PromptCorpus:
    """The prompts of a new, a resumed or a branched run, not yet fitted."""
    if any(map(is_iterable, (given or {}).values())):
        raise UserError(
            f"train.objective={config.train.objective} shuffles all of its prompts, and an "
            "IterableDataset has no length; give a datasets.Dataset, or a list"
        )
    data = as_recorded(config.data, record) if record else config.data
    has_environment = bool(config.grpo and config.grpo.environment)
    catalog = Catalog(False, (record or origin).get("data_revisions"), given)
    return prepare_prompts(data, config.train.objective, has_environment, catalog)


def fit_prompts(config: Config, corpus: PromptCorpus) -> tuple[Config, PromptCorpus]:
    """The config with the sizes that follow from the prompts, and the prompts that fit.

    All processes call it, since it tries any environment.
    """
    max_tokens = sampled_tokens(config)
    assert max_tokens
    room = Room(f"{config.train.objective}.max_tokens", max_tokens, position_limit(config))
    if environment := config.grpo and config.grpo.environment:
        room = room._replace(opening=opening_tokens(corpus.probes(), corpus.tokenizer, environment))
    corpus = corpus.fitted(room)
    # The corpus's section has stand-in names for a program's own records.
    data = config.data.model_copy(update=corpus.config.model_dump(include={"seq_len", "patches"}))
    return fit_vocabulary(fit_length(config, data), corpus), corpus
