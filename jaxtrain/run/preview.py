"""`jaxtrain schedule`."""

import jax

from jaxtrain.build import build_blueprint
from jaxtrain.config import Config
from jaxtrain.errors import UserError
from jaxtrain.layout import check_stages
from jaxtrain.parallel.mesh import MeshConfig
from jaxtrain.pipeline.plan import Plan
from jaxtrain.run.sources import prepare_data
from jaxtrain.stages.costs import plan_stages


def preview_plan(config: Config) -> Plan:
    """The plan that a run of this config would follow. It needs none of the run's devices."""
    if config.mesh.auto:
        raise UserError("mesh=auto depends on the devices; give a layout that jaxtrain plan finds")
    if (ranks := config.mesh.pipeline) == -1:
        raise UserError("mesh.pipeline=-1 depends on the devices; set it to the number of ranks")
    vocab_size = config.decoder.vocab_size
    check_stages(config, ranks, config.train.batch_size)
    if vocab_size is None:  # The head's cost depends on it.
        config, _ = prepare_data(config)
    blueprint = build_blueprint(config, MeshConfig().build(jax.devices()[:1]))
    return plan_stages(blueprint, config.pipeline, ranks, config.train, config.data.seq_len)
