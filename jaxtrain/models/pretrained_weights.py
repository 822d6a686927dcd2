"""Loads a pretrained model's safetensors into sharded weights, one tensor at a time."""

import logging
import re
from collections.abc import Callable
from functools import cache, cached_property, partial

import jax
import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.core.patterns import TEXT, TOWER, part_of
from jaxtrain.core.types import Json, PyTree, Shape
from jaxtrain.models.families.base import Family
from jaxtrain.models.hf import provenance
from jaxtrain.models.hf.contents import (
    WIDENED,
    checked,
    commonest,
    spare_mtp,
    stored_tensors,
    usual_dtype,
)
from jaxtrain.models.hf.files import Stored, weight_files
from jaxtrain.models.hf.mapping import is_stored
from jaxtrain.models.hf.multimodal import OTHER_PARTS, TEXT_ONLY, prefix_among
from jaxtrain.models.hf.packaging import Packaging
from jaxtrain.models.hf.quantisation import Scaled, Source
from jaxtrain.models.hf.tensor import Tensor
from jaxtrain.models.hf.towers import tower_tensors
from jaxtrain.models.layers.score_head import SCORE
from jaxtrain.models.new_tokens import Pieces, with_new_rows
from jaxtrain.models.precision.quantised import Packed, is_packed
from jaxtrain.models.pretrained import read_published
from jaxtrain.parallel.offload import at_rest, from_shards

log = logging.getLogger(__name__)


class PretrainedWeights:
    """A model's safetensors, downloaded if need be and checked against its config.

    Its tables get new rows for `new_tokens`, and up to a `vocab_size` that has grown. A reward
    model takes all but its head from a language model, whose own head is left out. A tower that is
    joined to the model, and its projector, are not among these weights.
    """

    def __init__(
        self, config: Family, shapes: dict[str, Shape], new_tokens: Pieces | None = None
    ) -> None:
        assert config.pretrained is not None
        self._name, self._config, self._shapes = config.pretrained, config, shapes
        self.published = read_published(self._name, config.ignore)
        self._new_tokens = new_tokens or {}
        vision, own = config.vision, self.published.model.vision
        self._is_joined = bool(vision and (vision.pretrained or not own))
        self._repository = repository = Repository(self._name)
        # Taken first, so that they cannot vouch for files that were replaced after being fetched.
        self._stamps = provenance.stamps(repository) if repository.is_in_store else None
        self._files = weight_files(repository)
        self._stored = stored_tensors(self._name, self._files, self.published.quantisation)
        rest = dict(self._stored)
        self.sources = self._match(rest)
        """Where each tensor is stored: in one place, or in one for each expert."""
        self._others = self._unread(rest)
        self.dtype = usual_dtype(self._usual_sources())
        """The smallest dtype that holds every tensor exactly, but for a minority in float32."""

    def load(self) -> dict[str, jax.Array]:
        """The weights, with the shapes' dtypes and shardings. The host holds one tensor at once."""
        return {name: w for tensor in self.sources for name, w in self._placed(tensor).items()}

    def read(self, tensor: Tensor, experts: slice = slice(None)) -> dict[str, np.ndarray]:
        """The weights in one tensor, in the dtype that they are stored in, or else widened."""
        sources = self.sources[tensor]
        if tensor.is_per_expert:
            # Each is read into its place, or the host would hold the experts twice.
            dtypes, sources = {WIDENED[each.dtype] for each in sources}, sources[experts]
            one = np.dtype((dtypes.pop() if len(dtypes) == 1 else "float32", tensor.shape[1:]))
            return tensor.split(np.fromiter((x.read() for x in sources), one, len(sources)))
        values = sources[0].read(experts)
        if self._has_tokens(tensor):
            values = with_new_rows(values, tensor.shape[0], self._new_tokens)
        return tensor.split(values)

    def fingerprint(self) -> str:
        """Text that differs between hosts whose copies of the files do."""
        return provenance.fingerprint(self._files)

    def origin(self) -> Json:
        """The weights' provenance: a hub model's commit, or the hashes of a folder's files."""
        return provenance.origin_of(self._repository, self._files, self._stamps)

    @cached_property
    def packaging(self) -> Packaging:
        is_mixed = commonest(self._usual_sources()) != "F32"
        wide = (t for t, found in self.sources.items() if found[0].dtype == "F32")
        copies = self._config.hf.copies(self._config).keys() & self._stored.keys()
        commit = f"@{self._files[0].parent.name}" if self._repository.is_on_hub else ""
        packaging = Packaging(
            names=[*(tensor.names()[0] for tensor in self.sources), *sorted(copies)],
            float32=[tensor.name for tensor in wide if is_mixed or tensor.is_exact],
            prefix=prefix_among([source.name for source in self._stored.values()]),
            wrapper=self.published.wrapper,
            others=self._others,
            base=self._repository.id + commit,
            fingerprint=provenance.fingerprint(self._files) if self._others else None,
        )
        is_text = self._is_joined or TEXT_ONLY in self._config.ignore
        return packaging.text_only() if is_text else packaging

    def _placed(self, tensor: Tensor) -> dict[str, PyTree]:
        """Each range of experts that this host has is read once, and no other."""

        @cache
        def read(how: Callable[..., dict], start: int | None, stop: int | None) -> dict:
            return how(tensor, slice(start, stop))

        def shard(how: Callable[..., dict], key: object, index: tuple[slice, ...]) -> np.ndarray:
            if tensor.is_stack:
                return read(how, index[0].start, index[0].stop)[key][:, *index[1:]]
            return read(how, None, None)[key][index]

        weights = {}
        for name in tensor.parts:
            if is_packed(like := self._shapes[name]) and like.is_published:
                self._check_packed(tensor, name, like)
                codes = place(partial(shard, self._read_packed, (name, 0)), like.codes)
                scales = place(partial(shard, self._read_packed, (name, 1)), like.scales)
                weights[name] = Packed(codes, scales, like.packing, like.block)
            else:
                weights[name] = place(partial(shard, self.read, name), like)
        return weights

    def _read_packed(self, tensor: Tensor, experts: slice) -> dict[tuple[str, int], np.ndarray]:
        """Each weight's codes and scales, which are cut from the tensor's as values are."""
        sources: list = self.sources[tensor]
        if tensor.is_per_expert:
            pair = [*map(np.stack, zip(*(each.packed() for each in sources[experts]), strict=True))]
        else:
            pair = sources[0].packed(experts)
        return {(k, at): v for at in (0, 1) for k, v in tensor.split(pair[at]).items()}

    def _check_packed(self, tensor: Tensor, name: str, like: Packed) -> None:
        for source in self.sources[tensor]:
            is_same = isinstance(source, Scaled) and source.dtype == like.packing
            is_same = is_same and tensor.is_transposed == (like.packing == "fp8")
            if not (is_same and source.inputs_per_scale == like.block):  # type: ignore[union-attr]
                raise UserError(
                    f"{source.file}: {source.name} is not in {like.packing} with a scale for each "
                    f"{like.block} inputs, as precision.published has it; leave that key out, or "
                    f"set precision.skip={name.removesuffix('.kernel')}"
                )

    @property
    def _has_score_head(self) -> bool:
        return self.published.model.head is not None

    def _has_tokens(self, tensor: Tensor) -> bool:
        return tensor.is_table and tensor.shape[0] == self._config.vocab_size

    def _usual_sources(self) -> list[Source]:
        return [each for t, found in self.sources.items() if not t.is_exact for each in found]

    def _match(self, stored: dict[str, Source]) -> dict[Tensor, list[Source]]:
        """Takes each tensor that the config needs out of `stored`."""
        config, present = self._config, {*stored}

        def take(name: str) -> Source | None:
            # A model that was saved without its head has no prefix on its names.
            spellings = (name, config.hf.module_name(name), name.partition(".")[2])
            return next((stored.pop(each) for each in spellings if each in stored), None)

        names = [f"{config.hf.modules[part]}.weight" for part in ("embedding", "output")]
        embedding, head = map(take, names)
        if config.tie_embeddings or self.published.model.tie_embeddings:
            embedding, head = embedding or head, head or embedding
        tables = dict(zip(names, (embedding, head), strict=True))
        shapes = {k: x for k, x in self._shapes.items() if k != SCORE or self._has_score_head}
        shapes = {k: x for k, x in shapes.items() if not self._is_joined or part_of(k) == TEXT}
        sources = {
            tensor: [
                self._checked(tensor, name, tables.get(name) or take(name))
                for name in tensor.names()
            ]
            for tensor in config.hf.tensors(config, shapes, present)
        }
        is_doubled = config.has_tied_head and embedding != head
        if is_doubled and embedding and head and not np.array_equal(embedding.read(), head.read()):
            raise UserError(
                f"{self._name} has a {names[1]} that differs from its embedding; set "
                "model.tie_embeddings=false"
            )
        for name, original in config.hf.copies(config).items():
            if (copy := take(name)) and not _begin_alike(copy, tables.get(original)):
                log.warning("%s differs from %s, which takes its place", name, original)
        return sources

    def _unread(self, rest: dict[str, Source]) -> list[str]:
        """The tensors to keep for the export. Refuses any other that no weight has taken."""
        config = self._config
        is_multimodal = self.published.wrapper is not None or TEXT_ONLY in config.ignore
        others = {name for name in rest if is_multimodal and OTHER_PARTS.fullmatch(name)}
        others |= {name for name in rest if re.fullmatch(config.hf.unused(config), name)}
        spare = self._spare_mtp(rest.keys() - others)
        if unknown := [rest[name].name for name in rest.keys() - others - spare]:
            raise UserError(
                f"{self._name} has {len(unknown)} tensor(s) for which its config has no place, "
                f"such as {min(unknown)}"
            )
        return sorted(others)

    def _spare_mtp(self, names: set[str]) -> set[str]:
        """The tensors of the multi-token prediction layers that are neither loaded nor exported."""
        used, counted = (getattr(x, "mtp_layers", 0) for x in (self._config, self.published.model))
        if 0 < used == counted or not (spare := spare_mtp(names, used)):
            return set()
        cause = f"model.mtp_layers={used}" if used < counted else "its config has no such layers"
        log.log(
            logging.INFO if used < counted else logging.WARNING,
            "Leaving %d tensors of multi-token prediction in %s out of the model and its export, "
            "since %s",
            *(len(spare), self._name, cause),
        )
        return spare

    def _checked(self, tensor: Tensor, name: str, source: Source | None) -> Source:
        shape = tensor.shape[1:] if tensor.is_per_expert else tensor.shape
        if self._has_tokens(tensor):
            shape = (min(shape[0], self.published.model.vocab_size or 0), *shape[1:])
        is_either_way = tensor.is_stack and self._config.hf.has_experts_either_way
        if is_either_way and isinstance(source, Stored) and source.shape[:0:-1] == shape[1:]:
            source = source.swapped()
        return checked(self._name, name, source, shape)


def load_tower(model: Family, shapes: dict[str, Shape]) -> dict[str, jax.Array]:
    """The tower's weights from `model.vision.pretrained`, with the shapes' dtypes and shardings."""
    vision = model.vision
    assert vision is not None and vision.pretrained is not None
    name = vision.pretrained
    stored = stored_tensors(name, weight_files(Repository(name)), None)
    own = {k: like for k, like in shapes.items() if part_of(k) == TOWER and is_stored(k)}
    weights: dict[str, jax.Array] = {}
    for tensor in tower_tensors(vision, own, stored):
        source = checked(name, tensor.name, stored.get(tensor.name), tensor.shape)
        weights |= {k: place(x.__getitem__, own[k]) for k, x in tensor.split(source.read()).items()}
    return weights


def _begin_alike(first: Source, second: Source | None) -> bool:
    return second is None or np.array_equal(first.read(slice(64)), second.read(slice(64)))


def place(values: Callable[..., np.ndarray], like: PyTree) -> PyTree:
    if is_packed(like):
        wide = jax.ShapeDtypeStruct(like.shape, np.float32, sharding=like.codes.sharding)
        packed = _quantiser(like.map(lambda part: part.sharding))(place(values, wide))
        return jax.tree.map(at_rest, jax.block_until_ready(packed), like)

    def shard(index: tuple[slice, ...]) -> np.ndarray:
        """An embedding's rows beyond `values` are its padding."""
        block = np.zeros(like.sharding.shard_shape(like.shape), like.dtype)
        found = values(index)
        block[: len(found)] = found
        return block

    return jax.block_until_ready(from_shards(like, shard))


@cache
def _quantiser(shardings: Packed) -> Callable[[jax.Array], Packed]:
    of = partial(Packed.of, packing=shardings.packing, block=shardings.block)
    return jax.jit(of, out_shardings=shardings)
