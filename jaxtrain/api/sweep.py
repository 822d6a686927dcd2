"""`jaxtrain.sweep`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from jaxtrain.api.arguments import Name, Overrides, as_config, as_overrides, with_data
from jaxtrain.api.folders import in_default_folder
from jaxtrain.api.guest import as_guest, start_jax
from jaxtrain.config import Config
from jaxtrain.core.errors import UserError
from jaxtrain.core.user_code import refuse_while_importing
from jaxtrain.run.sweep import Sources, SweepResult, run_sweep
from jaxtrain.run.variants import grid, load_sweep


def sweep(
    config: Name | Config | Mapping[str, object],
    variants: Mapping[str, Iterable[object]] | Sequence[Overrides],
    overrides: Overrides = (),
    data: object = None,
    eval_data: object = None,
    *,
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
) -> SweepResult:
    """Trains [variants of a config](sweeps.md), and compares them, as `jaxtrain sweep` does.

    A variant that diverges or fails is recorded in its row, and the others go on.

    Args:
      config, overrides, data, eval_data: as for `train`, and shared by all variants.
      variants: a dict from each key to its values, for every combination of them, or a list with
        each variant's overrides.
      metric: what the rows are sorted by. By default `eval_loss` or, with no held-out data, `loss`.
        Under `grpo` they are `eval_reward` and `reward`.
      mode: whether the lowest or the highest value is best. By default the lowest, but for rewards.

    Example:
      >>> import jaxtrain
      >>> def best_rate():
      ...     result = jaxtrain.sweep("quickstart", {"optimizer.lr": [1e-3, 3e-3, 1e-2]})
      ...     return result.rows[0]["settings"]["optimizer.lr"]
    """
    if mode not in ("min", "max", None):
        raise UserError(f'mode must be "min" or "max"; found {mode!r:.80}')
    shared, combinations = as_overrides(overrides), _combinations(variants)
    loaded = load_sweep(lambda own: as_config(config, [*shared, *own]), combinations)
    refuse_while_importing()
    start_jax()
    with as_guest():
        sources: dict[str, Sources] = {}
        for at, (variant, own) in enumerate(zip(loaded.variants, combinations, strict=True)):
            with_sources, train, held_out = with_data(variant.config, data, eval_data, shared + own)
            loaded.variants[at] = variant._replace(config=with_sources)
            sources[variant.name] = train, held_out
        placed = loaded if loaded.is_named else in_default_folder(loaded, sources)
        return run_sweep(placed, sources, metric, mode, is_guest=True)


def _combinations(variants: object) -> list[list[str]]:
    """Each variant's overrides."""
    if variants and isinstance(variants, Mapping):
        return grid([_axis(key, values) for key, values in variants.items()])
    if not (variants and isinstance(variants, list | tuple)):
        raise UserError(
            'variants must be like {"optimizer.lr": [1e-4, 3e-4]}, or a list with the overrides of '
            f"each variant; found {variants!r:.80}"
        )
    return [*map(as_overrides, variants)]


def _axis(key: str, values: object) -> list[list[str]]:
    is_several = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    if not (is_several and (listed := [*values])):  # type: ignore[misc]
        raise UserError(f"variants[{key!r}] must be a list of values; found {values!r:.80}")
    return [as_overrides({key: value}) for value in listed]
