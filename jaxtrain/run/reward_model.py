"""A frozen reward model as an entry of `grpo.rewards`."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import jax
from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.config.build import build_abstract_state, unsharded_state
from jaxtrain.config.schema import amend
from jaxtrain.core.errors import UserError
from jaxtrain.data.example_types import PICTURE, Completion, Conversation, Message, PromptPicture
from jaxtrain.data.readers.pictures import as_parts
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.models.layers.weights import cast_matrices
from jaxtrain.parallel.hosts import together
from jaxtrain.parallel.memory import explain_memory_errors
from jaxtrain.parallel.mesh import MeshConfig
from jaxtrain.run.load_model import SavedModel, open_model
from jaxtrain.run.picture_token import with_picture_token
from jaxtrain.run.prompt_encoding import Encoded, Parsed, decoded
from jaxtrain.run.reward_scores import RewardScorer, encode_with_pictures
from jaxtrain.training.reward_config import RewardConfig

log = logging.getLogger(__name__)

_KEYS = (
    *("train.dtype", "model.max_positions", "data.tokenizer", "data.eos_token"),
    *("data.chat_template", "data.template_args.*"),
    *("data.image_pixel_limit", "model.vision.min_pixels", "model.vision.max_pixels"),
)
Turns = str | list[Message]


def find_reward_model(entry: RewardConfig, dtype: str) -> SavedModel:
    """The model that an entry names, to compute in `dtype`. It reads no weight.

    The entry's `args` are overrides, as `jaxtrain.load` takes them.
    """
    given = {"train.dtype": dtype} | (entry.args or {})
    overrides = [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in given.items()]
    try:
        saved = open_model(entry.source, overrides, _KEYS)
        saved.check_is_reward_model()
        if not saved.config.data.tokenizer:
            raise UserError("it has no tokenizer.json; name one in args: {data.tokenizer: PATH}")
    except UserError as error:
        raise UserError(f"grpo.rewards has the model {entry.source}: {error}") from None
    if saved.run:  # A checkpoint is read in the dtypes that it has.
        return saved
    return replace(saved, config=amend(saved.config, precision=_held(saved.config)))


def model_entries(config: Config) -> list[RewardConfig]:
    """The entries of `grpo.rewards` that are models."""
    return [entry for entry in config.grpo.rewards if entry.model] if config.grpo else []


def reward_model_sizes(config: Config) -> list[tuple[int, int]]:
    """The bytes of each model in `grpo.rewards`, and the width along which they are sharded."""
    sizes = []
    for entry in model_entries(config):
        own = find_reward_model(entry, config.train.dtype).config
        weights = jax.tree.leaves(unsharded_state(amend(own, precision=_held(own))).shapes.weights)
        sizes.append((sum(each.size * each.dtype.itemsize for each in weights), own.decoder.dim))
    return sizes


class RewardModel:
    """A reward function that runs a model on the run's devices. All processes make and call it.

    It reads the prompts and the completions with its own tokenizer, chat template and processor.
    """

    def __init__(
        self, entry: RewardConfig, mesh: Mesh, dtype: str, has_pictures: bool = False
    ) -> None:
        log.info("Loading the reward model %s", entry.source)
        saved = together(lambda: find_reward_model(entry, dtype))
        config = together(lambda: with_picture_token(saved.config))
        if has_pictures and not config.data.picture_format:
            raise UserError(
                f"grpo.rewards has the model {entry.source}, which has no vision tower and would "
                "not see the prompts' pictures; train one on pairs with pictures"
            )
        self._tokenizer, self._data = together(lambda: load_tokenizer(config.data)), config.data
        mesh = _mesh_for(config, mesh)
        with explain_memory_errors(f"use more devices, or a smaller model than {entry.source}"):
            abstract = build_abstract_state(config, mesh)
            module = abstract.model(saved.state(abstract.shapes).weights)
            self._module = cast_matrices(module, config.train.dtype)
        self._scorer = RewardScorer(config, mesh)

    @property
    def weights(self) -> list[jax.Array]:
        """The arrays that it keeps on the devices."""
        return jax.tree.leaves(self._module)

    def __call__(
        self,
        prompts: Sequence[Turns],
        completions: Sequence[Turns],
        prompt_pictures: Sequence[Sequence[PromptPicture]] = (),
        **columns: object,
    ) -> list[float | UserError]:
        """Each completion's score or, if the model cannot read it whole, the reason."""
        shown, scores = prompt_pictures or [()] * len(prompts), list[float]()
        read = [self._read(*each) for each in zip(prompts, completions, shown, strict=True)]
        with explain_memory_errors("lower grpo.max_tokens, or use more devices"):
            for some in decoded((each for each in read if isinstance(each, Encoded)), self._data):
                scores += self._scorer(self._module, *some).tolist()
        remaining = iter(scores)
        return [each if isinstance(each, UserError) else next(remaining) for each in read]

    def _read(
        self, prompt: Turns, completion: Turns, pictures: Sequence[PromptPicture]
    ) -> Encoded | UserError:
        example: Parsed = self._joined(prompt, completion)
        if refs := tuple(each.ref() for each in pictures if each.ref):
            example = Completion(example, "") if isinstance(example, str) else example
            example = example._replace(pictures=refs)
        try:
            encoded = encode_with_pictures(self._tokenizer, example, self._data)
            self._scorer.check(encoded.ids)
        except UserError as error:
            return error
        return encoded

    def _joined(self, prompt: Turns, completion: Turns) -> str | Conversation:
        """A side of a pair as training reads it: text is a turn, unless it is formatted already."""
        if isinstance(prompt, str) and isinstance(completion, str):
            chat = self._tokenizer.has_template and self._tokenizer.chat_for(Conversation([]))
            if not chat or chat.is_formatted(prompt):
                return prompt + completion
        return Conversation([*_turns("user", prompt), *_turns("assistant", completion)])


def _turns(role: str, given: Turns) -> list[Message]:
    if not isinstance(given, str):
        return given
    return [
        {"role": role, "content": as_parts(given) if role == "user" and PICTURE in given else given}
    ]


def _held(config: Config) -> dict[str, str]:
    """The `precision` keys for matrices that are kept in the dtype in which they multiply."""
    return {"weights": "bfloat16"} if config.train.dtype == "bfloat16" else {}


def _mesh_for(config: Config, mesh: Mesh) -> Mesh:
    """The run's devices, with the model's weights sharded over as many as its width allows.

    Only ids and scores pass between the two models, so the policy's own axes need not suit it.
    """
    fsdp = math.gcd(mesh.size, config.decoder.dim)
    return MeshConfig(data=-1, fsdp=fsdp).build([*mesh.devices.flat])
