"""Optimizers and learning-rate schedules.

An optimizer is an Optax transformation at the peak learning rate. The step clips before it, and
scales its update by the schedule's factor, so the optimizer's state holds no place in a schedule.
"""

from typing import Annotated

from pydantic import Field

from jaxtrain.optim.optimizers import AdamWConfig, SgdConfig
from jaxtrain.optim.schedules import ConstantConfig, CosineConfig, WsdConfig

OptimizerConfig = Annotated[AdamWConfig | SgdConfig, Field(discriminator="name")]
ScheduleConfig = Annotated[CosineConfig | ConstantConfig | WsdConfig, Field(discriminator="name")]
