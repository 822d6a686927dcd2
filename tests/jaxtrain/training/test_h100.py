"""The real step, compiled for H100s that are not there.

The models have 1 to 4 layers, and each bound on a peak is 5% above what JAX 0.12.1 compiles.
`python -m benchmarks.fits` checks their memory at full depth.
"""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxtrain
from benchmarks import fits
from benchmarks.absent_h100 import compile_programs, compile_step, h100s, sampling_peak
from benchmarks.audit import audit
from benchmarks.fits import GIB
from benchmarks.overlap import simulate
from jaxtrain.parallel.mesh import MeshConfig
from jaxtrain.parallel.token_dispatch import MoeConfig
from jaxtrain.planner.choice import Choice
from jaxtrain.planner.cluster import load_cluster
from jaxtrain.planner.compile_only import UNPOLISHED
from jaxtrain.planner.dry_run import device_peak
from jaxtrain.planner.hlo import COLLECTIVES, Program
from jaxtrain.planner.search import Search
from jaxtrain.planner.workload import Workload
from jaxtrain.training.exchange_check import trial_program

pytestmark = [pytest.mark.h100, pytest.mark.usefixtures("really_compile")]


def elements(hlo, collective):
    """The size of each array that `collective` gives, by dtype."""
    lines = "\n".join(line for line in hlo.splitlines() if f" {collective}" in line)
    for line in re.findall(rf"= (.*?) {collective}(?:-start)?\(", lines):
        for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", line):
            yield dtype, math.prod(int(dim) for dim in dims.split(",") if dim)


def assert_audit(hlo, exposed_ms, **most_gib):
    """No float32 matmul, and between half and all of this traffic and exposed communication."""
    program = Program(hlo)
    found = audit(program)
    assert found.float32_matmuls == 0
    sizes = {kind: getattr(found, kind) / GIB for kind in most_gib}
    assert all(most / 2 <= sizes[kind] <= most for kind, most in most_gib.items()), sizes
    assert exposed_ms / 2 <= 1e3 * simulate(program, load_cluster("h100")).exposed <= exposed_ms


def assert_no_involuntary_remat(capfd):
    """XLA's partitioner logs a warning when it can reshard an array only by replicating it."""
    assert "Involuntary full rematerialization" not in capfd.readouterr().err


def test_the_check_for_involuntary_remat_catches_a_resharding_that_replicates(capfd):
    mesh = Mesh(np.reshape(h100s(8), (2, 2, 2)), ("a", "b", "c"))
    x = jax.ShapeDtypeStruct((64, 64), "float32", sharding=NamedSharding(mesh, P(("a", "b"))))

    def reshard(spec):
        program = jax.jit(lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec)))
        program.lower(x).compile(UNPOLISHED)

    reshard(P(None, ("a", "b")))
    assert_no_involuntary_remat(capfd)
    reshard(P(None, "c"))
    with pytest.raises(AssertionError):
        assert_no_involuntary_remat(capfd)


def test_llama3_1b_on_one_h100_has_no_float32_matmul_and_few_copies():
    hlo = compile_step(jaxtrain.load_config("llama3-1b", ["model.layers=4"]), gpus=1).as_text()
    assert_audit(hlo, exposed_ms=0, copied=1.2, elementwise=24, gathered=0)


def test_the_audit_sees_float32_matmuls_and_gathers_that_nothing_hides():
    model = "model={layers: 2, dim: 256, heads: 4, vocab_size: 1024}"
    config = jaxtrain.load_config("llama3-8b", [model, "data.seq_len=256", "train.dtype=float32"])
    program = Program(compile_step(config, gpus=8).as_text())
    found, times = audit(program), simulate(program, load_cluster("h100"))
    assert found.float32_matmuls >= 3 * 7 * 2
    assert 0 < times.exposed < times.collectives and 0 < found.gathered < found.exchanged


def test_a_config_that_names_no_dtype_gets_our_kernels():
    model = {"layers": 1, "dim": 128, "heads": 2, "vocab_size": 256}
    config = jaxtrain.load_config({"model": model, "train": {"steps": 1}})
    hlo = compile_step(config, gpus=1).as_text()
    assert "flash_attention_dkv" in hlo and "cross_entropy_dtable" in hlo


@pytest.mark.parametrize(("gpus", "is_dense"), [(8, False), (16, True)])
def test_the_experts_exchange_is_ragged_inside_a_host_and_dense_between_hosts(gpus, is_dense):
    mesh = MeshConfig(expert=gpus).build(h100s(gpus))
    program = trial_program(mesh, MoeConfig(), "bfloat16").lower().compile(UNPOLISHED)
    hlo = program.as_text()
    assert "ragged-all-to-all" in hlo and "grouped_matmul_outer" in hlo
    # Each of the two hosts gets all 1,024 copies of a device of the other, wanted or not.
    assert (("bf16", 2 * 1024 * 256) in set(elements(hlo, "all-gather"))) == is_dense


def test_llama3_8b_on_8_h100s_has_our_kernel_and_scattered_gradients(capfd):
    config = jaxtrain.load_config("llama3-8b", ["model.layers=4"])
    compiled = compile_step(config, gpus=8)
    hlo = compiled.as_text()
    assert (config.train.batch_size, config.data.seq_len) == (8, 8192)
    assert all(f"flash_attention_{part}" in hlo for part in ("forward", "dq", "dkv"))
    assert "swiglu_forward" in hlo and "swiglu_backward" in hlo
    assert 20 * GIB < audit(Program(hlo)).traffic_outside_matmuls < 26.5 * GIB
    assert_no_involuntary_remat(capfd)
    assert_audit(hlo, exposed_ms=3.5, copied=2.7, elementwise=7.9, gathered=4.3)
    # At this depth, attention's 2 GiB of stored score gradients lie beside the head's gradient.
    assert device_peak(compiled) < 11.3 * GIB
    # Only the norms' scales are all-reduced. Matrices and their gradients travel in bf16.
    assert sum(size for _, size in elements(hlo, "all-reduce")) < 10**6
    assert not [*elements(hlo, "reduce-scatter")]
    assert ("bf16", 4096 * 14336) in set(elements(hlo, "all-to-all"))
    assert {dtype for dtype, size in elements(hlo, "all-gather") if size > 10**6} == {"bf16"}


def test_llama3_405b_on_512_h100s_in_stages_counts_the_activations_that_wait(capfd):
    settings = ["model.layers=4", *fits.STAGES]
    config = jaxtrain.load_config("llama3-405b", settings)
    assert (config.train.batch_size, config.data.seq_len) == (512, 8192)
    peaks, programs = compile_programs(config, gpus=512)
    hlo = "".join(compiled.as_text() for compiled in programs)
    assert "flash_attention_dkv" in hlo and "cross_entropy_" in hlo
    assert_no_involuntary_remat(capfd)
    state = 16 * (4 * 3.19e9 + 2 * 128256 * 16384) / 512
    assert state < max(peaks) < 3.7 * GIB


def test_llama3_8b_on_8_h100s_streams_a_sequence_of_131072_tokens(capfd):
    config = jaxtrain.load_config("llama3-8b-128k", ["model.layers=2", "train.remat=streamed"])
    assert config.data.seq_len == 131072
    compiled = compile_step(config, gpus=8)
    hlo = compiled.as_text()
    assert "flash_attention_dkv" in hlo and "cross_entropy_" in hlo
    assert_no_involuntary_remat(capfd)
    assert device_peak(compiled) < 7.9 * GIB
    # No device holds the whole sequence's hidden states, or the MLP's activations of its shard.
    assert not re.search(r"\[(1,)?131072,4096\]|\[(16384|2,8192),14336\]", hlo)


def test_llama3_8b_on_one_h100_keeps_adams_moments_on_the_host():
    config = jaxtrain.load_config("llama3-8b-1gpu", ["model.layers=2"])
    assert (config.train.batch_size, config.data.seq_len) == (1, 8192)
    compiled = compile_step(config, gpus=1)
    weights = 2 * 218e6 + 2 * 128256 * 4096
    assert compiled.memory_analysis().host_argument_size_in_bytes > 8 * weights
    assert 8 * weights < device_peak(compiled) < 18.6 * GIB


def test_offloaded_activations_leave_the_device_and_zero_2_scatters_the_gradients():
    settings = ("model.layers=4", "model.vocab_size=8192", "train.scan=true", "mesh={data: 8}")
    away = ("memory.offload_activations=true", "memory.zero=2")
    compiled = compile_step(jaxtrain.load_config("llama3-8b", [*settings, *away]), gpus=8)
    saved = 2 * 4 * 8192 * (2 * 14336 + 3 * 4096)
    assert compiled.memory_analysis().host_temp_size_in_bytes > saved
    assert sum(size for _, size in elements(compiled.as_text(), "all-reduce")) < 10**6


@pytest.mark.parametrize(("scaling", "gpus"), [("current", 1), ("delayed", 8)])
@pytest.mark.sweep("current-1")
def test_every_matmul_of_a_blocks_linear_layers_is_an_fp8_call(scaling, gpus):
    settings = ("model.layers=1", "model.vocab_size=256", f"train.batch_size={gpus}")
    precision = f"precision={{matmul: fp8, scaling: {scaling}}}"
    hlo = compile_step(jaxtrain.load_config("llama3-8b", [*settings, precision]), gpus).as_text()
    calls = re.findall(r'= \(\w+\[(\d+),(\d+)\].*custom_call_target="__cublas([^"]*)"', hlo)
    assert {target for *_, target in calls} == {"$lt$matmul$f8"}
    # XLA may join matmuls that share an operand, so it is their results that are counted.
    kernels = [(4096, 4096), (4096, 1024)] * 2 + [(4096, 14336)] * 3
    results = sum(8192 * (rows + columns) + rows * columns for rows, columns in kernels)
    assert sum(int(rows) * int(columns) for rows, columns, _ in calls) == results
    gathered = {dtype for dtype, size in elements(hlo, "all-gather") if size >= 4096 * 1024}
    assert gathered == ({"f8e4m3fn"} if gpus > 1 else set())
    assert gpus == 1 or audit(Program(hlo)).traffic_outside_matmuls < 8.6 * GIB


def test_a_rings_next_block_travels_during_the_kernel_beside_a_linear_layer(capfd):
    model = "{family: hybrid, pattern: [mamba2, attention], layers: 2, dim: 512, heads: 4, "
    model += "mamba2: {heads: 16}, vocab_size: 8192}"
    config = jaxtrain.load_config("llama3-8b-128k", [f"model={model}", "train.remat=none"])
    hlo = compile_step(config, gpus=8).as_text()
    assert "linear_attention_" in hlo
    assert_no_involuntary_remat(capfd)
    flights = re.findall(r"collective-permute-start\((.*?)collective-permute-done\(", hlo, re.S)
    kernels = r"custom-call\([^\n]*flash_attention_([a-z]+)"
    covered = {name for flight in flights for name in re.findall(kernels, flight)}
    assert "forward" in covered and covered & {"dq", "dkv"}


def test_qwen3_30b_on_32_h100s_has_our_kernel_and_experts_that_stay_sharded(capfd):
    config = jaxtrain.load_config("qwen3-30b-a3b", ["model.layers=4"])
    assert (config.train.batch_size, config.data.seq_len) == (32, 8192)
    compiled = compile_step(config, gpus=32)
    hlo = compiled.as_text()
    assert all(f"grouped_matmul_{part}" in hlo for part in ("forward", "transposed", "outer"))
    assert "ragged-all-to-all" in hlo
    assert_audit(hlo, exposed_ms=32, copied=10.5, elementwise=8, gathered=2.3)
    assert_no_involuntary_remat(capfd)
    assert device_peak(compiled) < 9.3 * GIB
    # FSDP gathers a device's own 16 experts of one layer. Only the vocabulary's tables are larger.
    own, table = 16 * 2048 * 768, 151936 * 2048
    assert {size for _, size in elements(hlo, "all-gather") if size >= own} == {own, 2 * own, table}


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("qwen3.5", "delta_rule"),
        ("qwen3.5-lora", "delta_rule"),
        ("gpt-oss", "grouped_matmul_outer"),
        ("gpt-oss-lora", "grouped_matmul_transposed"),
    ],
)
@pytest.mark.sweep("qwen3.5-lora-delta_rule", "gpt-oss-grouped_matmul_outer")
def test_qwen3_5_and_gpt_oss_have_our_kernels_and_no_float32_matmul(name, kernels, capfd):
    fit = fits.FITS[name]
    layers = "model.layers=2" if "qwen" in name else "model.layers=1"
    hlo = compile_step(fit.load(layers, "model.vocab_size=8192"), fit.gpus).as_text()
    assert all(each in hlo for each in (kernels, "flash_attention_dq", "cross_entropy_dhidden"))
    assert audit(Program(hlo)).float32_matmuls == 0
    assert_no_involuntary_remat(capfd)


def test_pictures_take_our_kernel_and_stay_with_their_sequences(capfd):
    text = "layers: 1, dim: 256, heads: 2, mlp_dim: 320, vocab_size: 256"
    tower = "layers: 1, dim: 288, heads: 4, deepstack_layers: [0], two_way: true"
    model = f"model={{family: qwen3_vl, {text}, vision: {{{tower}}}}}"
    config = jaxtrain.load_config("qwen3-vl-8b", [model, "data.seq_len=1664", "data.patches=4992"])
    hlo = compile_step(config, gpus=8).as_text()
    assert_no_involuntary_remat(capfd)
    for operand in ("1,4992,4,128", "1,1664,2,128"):  # The tower's heads of 72 are padded.
        assert re.search(rf"bf16\[{operand}\][^\n]* custom-call\([^\n]*flash_attention_dkv", hlo)
    # The tokens' embeddings are exchanged, as in any step. Nothing as long as the patches is.
    sent = {size for collective in COLLECTIVES for _, size in elements(hlo, collective)}
    assert 1664 * 256 in sent and not [size for size in sent if size % 4992 == 0]


def test_latent_attention_compiles_with_folded_experts_in_two_levels_and_fp8(capfd):
    model = "{family: deepseek_v3, layers: 1, dim: 2048, heads: 16, head_dim: 192, rope_dim: 64, "
    model += "value_dim: 128, experts: 32, top_k: 4, expert_dim: 512, vocab_size: 8192}"
    layout = ["mesh={expert: 4, context: 2, tensor: 2, fold: true}", "moe={hosts: 2, payload: fp8}"]
    config = jaxtrain.load_config("llama3-8b", [f"model={model}", *layout])
    hlo = compile_step(config, gpus=16).as_text()
    assert "flash_attention_dv" in hlo and "grouped_matmul_outer" in hlo
    assert_no_involuntary_remat(capfd)
    assert "u8" in {dtype for dtype, _ in elements(hlo, "ragged-all-to-all")}


def test_adapters_on_experts_compile_with_our_kernel_and_no_whole_gradient():
    config = jaxtrain.load_config("qwen3-30b-a3b", ["model.layers=1", "lora.targets=experts"])
    hlo = compile_step(config, gpus=8).as_text()
    outers = re.findall(r"= \(?f32\[([\d,]+)\][^\n]* custom-call\([^\n]*grouped_matmul_outer", hlo)
    assert outers and all("64" in shape.split(",") for shape in outers), outers


def test_initialising_llama3_8b_takes_little_more_than_each_gpus_shard():
    config = jaxtrain.load_config("llama3-8b", ["model.layers=2", "model.vocab_size=8192"])
    assert fits.initialisation_over_shard(config) < 1.4


def test_tensor_parallelism_scatters_activations_and_stays_in_a_host(capfd):
    overrides = ["model.layers=2", "model.dropout=0.1", "mesh.tensor=4", "train.microbatches=2"]
    config = jaxtrain.load_config("llama3-8b", [*overrides, "train.scan=true"])
    hlo = compile_step(config, gpus=16).as_text()
    assert "flash_attention_dkv" in hlo
    assert_no_involuntary_remat(capfd)
    assert max(size for _, size in elements(hlo, "all-reduce")) < 10**6
    assert ("bf16", 8192 // 4 * 4096) in set(elements(hlo, "reduce-scatter"))
    # Around attention and the MLP: their inputs, those again, and their outputs' gradients.
    gathers = [each for each, _ in Program(hlo).executed() if each.collective == "all-gather"]
    assert sum(each.exchanged == 2 * 8192 * 4096 for each in gathers) <= 6 + 2  # And the ends'.
    for group in config.mesh.build(h100s(16)).devices.reshape(-1, 4):
        assert len({device.process_index for device in group}) == 1


def test_dpo_with_lora_and_windows_compiles_with_our_kernel_and_no_whole_logits(capfd):
    model = (
        "{family: gemma3, layers: 4, dim: 1024, heads: 8, vocab_size: 262144, full_layers: [1, 3]}"
    )
    overrides = [f"model={model}", "lora.rank=16", "train.objective=dpo", "mesh.tensor=2"]
    config = jaxtrain.load_config("llama3-8b", [*overrides, "train.scan=true"])
    compiled = compile_step(config, gpus=8)
    assert "flash_attention_dkv" in compiled.as_text()
    assert_no_involuntary_remat(capfd)
    logits = 4 * 262144 * config.train.batch_size * config.data.seq_len / 8
    assert compiled.memory_analysis().peak_memory_in_bytes < 0.75 * logits


def test_grpo_compiles_its_step_and_its_sampler_within_the_estimate(capfd):
    config = fits.FITS["8b-grpo"].load("model.layers=1", "model.vocab_size=8192")
    hlo = compile_step(config, gpus=8).as_text()
    assert "flash_attention_dkv" in hlo and audit(Program(hlo)).float32_matmuls == 0
    estimate = Search(Workload(config), load_cluster("h100"), 8).estimate(Choice.of(config, 8))
    assert sampling_peak(config, 8) == pytest.approx(sum(estimate.sampling.values()), rel=0.15)
    assert_no_involuntary_remat(capfd)


@pytest.mark.skipif(jax.__version_info__[:2] != (0, 11), reason="others need a GPU for cuDNN")
@pytest.mark.parametrize(("remat", "forward_passes"), [("selective", 1), ("full", 2)])
def test_only_full_remat_repeats_cudnns_forward_pass(monkeypatch, remat, forward_passes):
    """JAX asks the library for its version, which is all that a compilation needs of it."""
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(version, lambda: 91900)
    settings = ["model.layers=1", "model.vocab_size=256", "train.attention=cudnn"]
    config = jaxtrain.load_config("llama3-1b", [*settings, f"train.remat={remat}"])
    calls = re.findall(r'target="__cudnn\$fmha(\w+)"', compile_step(config, gpus=8).as_text())
    assert sorted(name.endswith("Backward") for name in calls) == [False] * forward_passes + [True]
