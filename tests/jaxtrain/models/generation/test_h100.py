"""The engine's programs, compiled for H100s that are not there."""

from unittest.mock import Mock

import jax
import numpy as np
import pytest

import jaxtrain
from benchmarks.absent_h100 import h100s
from jaxtrain.config.build import build_abstract_state
from jaxtrain.core.picture_format import Grid
from jaxtrain.core.pictures import Picture
from jaxtrain.models.generation.engine import Engine
from jaxtrain.models.generation.programs import Inputs
from jaxtrain.models.generation.sampling import Sampler
from jaxtrain.models.generation.shown import Run
from jaxtrain.models.generation.tower_passes import _Wanted
from jaxtrain.models.layers.kv_cache import ALL_TOKENS
from jaxtrain.planner.compile_only import UNPOLISHED
from kernels_pallas.attention import Call

pytestmark = [pytest.mark.h100, pytest.mark.usefixtures("really_compile")]

PAGES = 2**15


def engine_of(monkeypatch, name, *overrides, **options):
    layout = ["mesh={data: 2, fsdp: 1, context: 2, tensor: 2}", "model.vocab_size=4096"]
    config = jaxtrain.load_config(name, ["model.layers=1", *layout, *overrides])
    abstract = build_abstract_state(config, mesh := config.build_mesh(h100s(8)))

    def cast(x):
        return x.update(dtype="bfloat16") if x.ndim > 1 else x

    monkeypatch.setattr("jaxtrain.models.generation.engine.for_decoding", lambda model, *_: model)
    model = abstract.model(jax.tree.map(cast, abstract.shapes.weights))
    return Engine(model, mesh, "bfloat16", lambda: 0, **options)


def test_both_programs_use_the_mosaic_kernel_and_neither_copies_a_pool(monkeypatch):
    programs = engine_of(monkeypatch, "llama3-8b").programs
    pools = programs.pool_shapes({ALL_TOKENS: PAGES})

    def inputs(rows, length):
        tokens, table, row = (np.zeros((rows, *end), np.int32) for end in ([length], [256], []))
        return Inputs(tokens, row, row, row, row, {ALL_TOKENS: table})

    sampler = Sampler.of({}, 256, ["temperature", "top_p"], 4096)
    decoding = (inputs(256, 1), sampler, np.zeros(8, np.int32), np.int32(1))
    cache = PAGES * programs.page_bytes()[ALL_TOKENS]
    for program, arguments in (
        (programs.prefill_program, [inputs(32, 128)]),
        (programs.decode_program, decoding),
    ):
        compiled = program.lower(programs.weights, pools, *arguments).compile(UNPOLISHED)
        memory = compiled.memory_analysis()
        assert "paged_attention" in compiled.as_text()
        assert memory.alias_size_in_bytes == cache
        assert memory.temp_size_in_bytes < cache / 8, "the keys alone are half of it"


@pytest.mark.parametrize("backend", ["mosaic"])
@pytest.mark.sweep("mosaic")
def test_the_tower_takes_the_back_end_that_is_chosen_at_its_first_picture(backend, monkeypatch):
    shallow = ("model.vision.layers=1", "model.vision.deepstack_layers=[]")
    choose = Mock(return_value=backend)
    tower = engine_of(monkeypatch, "qwen3-vl-8b", *shallow, choose_attention=choose).tower
    program, tower.tower_program = tower.tower_program, Mock()
    assert not choose.called

    pixels = np.zeros((64, 3 * 16 * 16), np.uint8)
    for _ in range(2):
        tower._run([[_Wanted(0, Run(0, 16, 1, Picture(pixels, Grid(8, 8))))], []])
    choose.assert_called_once_with([Call(1, 8192, 16384, 8, 8, 72, 72, "bfloat16", segments=True)])
    compiled = program.lower(*tower.tower_program.call_args.args).compile(UNPOLISHED)
    assert "flash_attention_forward" in compiled.as_text()
