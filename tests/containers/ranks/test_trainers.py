"""Checkpoints that DeepSpeed, FSDP and Megatron Core really saved, on two and three processes."""

import argparse
import json
import shutil

import pytest
import torch
from transformers import AutoConfig

from lazyckpt import Checkpoint, RefusedError
from tests.containers.ranks.judging import assert_converts, source_of
from tests.containers.ranks.trainers import train
from tests.support import assert_same_bits, computed, read_config

ZERO2 = "zero2-3-tied-frozen"
ZERO3 = "zero3-3-tied-frozen"
FSDP = "fsdp-3-tied"
MEGATRON = "megatron-2-qwen2"
RUNS = [ZERO2, ZERO3, FSDP, MEGATRON, "zero1-2-frozen", "zero3-2-bf16", "fsdp-2-experts"]
OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(folder, RUNS)
    return folder


@pytest.fixture
def copy_of(runs, tmp_path):
    return lambda run: shutil.copytree(runs / run / "saved", tmp_path / run)


@pytest.mark.parametrize("run", RUNS)
def test_a_run_gives_the_trained_model(runs, tmp_path, run):
    assert_converts(runs / run, tmp_path / "out")


def test_a_distributed_checkpoint_loses_its_prefix_its_optimizer_and_its_second_copy_of_a_tied_weight(runs, tmp_path):
    assert_converts(runs / FSDP, tmp_path / "out", runs / FSDP / "saved" / "distributed")


@pytest.mark.parametrize("run", [ZERO3, FSDP])
def test_no_file_of_the_trainer_is_copied(runs, run):
    plan = Checkpoint.open(source_of(runs / run)).explain()
    assert set(plan.files) - {"config.json"} == {"model.safetensors"}
    assert ("config.json" in plan.files) == (run == FSDP)


def test_weights_that_the_trainer_gathered_win_over_its_ranks(copy_of):
    saved = copy_of(ZERO3)
    torch.save({"rng": torch.ones(1)}, saved / "rng_state_0.pth")
    assert "model.norm.weight" in Checkpoint.open(saved)
    torch.save({"a.lora_A.weight": torch.ones(1, 1)}, saved / "adapter_model.bin")
    assert list(Checkpoint.open(saved)) == ["a.lora_A.weight"]


def test_latest_chooses_the_step(copy_of):
    saved = copy_of(ZERO2)
    last = computed(Checkpoint.open(saved))
    assert_same_bits(last, computed(Checkpoint.open(saved / "global_step2")))
    (saved / "latest").write_bytes(b"\xef\xbb\xbfglobal_step1\r\n")
    first = computed(Checkpoint.open(saved))
    assert_same_bits(first, computed(Checkpoint.open(saved, subfolder="global_step1")))
    assert not torch.equal(first["model.norm.weight"], last["model.norm.weight"])

    (saved / "latest").write_text("../elsewhere")
    with pytest.raises(
        RefusedError, match=r"names '\.\./elsewhere', but the steps there are global_step1, global_step2"
    ):
        Checkpoint.open(saved)
    (saved / "latest").unlink()
    with pytest.raises(RefusedError, match="no file `latest`"):
        Checkpoint.open(saved)


@pytest.mark.parametrize(
    ("run", "name"),
    [
        (ZERO2, OPTIMIZER.format(0)),
        (ZERO2, OPTIMIZER.format(2)),
        (ZERO2, "mp_rank_00_model_states.pt"),
        (ZERO3, OPTIMIZER.format(1)),
        (ZERO3, MODEL.format(2)),
        (FSDP, "model_world_size_3_rank_2.pt"),
    ],
)
def test_a_missing_rank_is_named(copy_of, run, name):
    file = max(copy_of(run).rglob(name))
    file.unlink()
    with pytest.raises(RefusedError, match=f"lacks {name}"):
        Checkpoint.open(file.parent)


@pytest.mark.parametrize(
    ("run", "names"),
    [
        (ZERO2, OPTIMIZER.format(1)),
        (ZERO3, OPTIMIZER.format(1)),
        (ZERO3, MODEL.format(1)),
        (FSDP, "*_rank_1.pt"),
    ],
)
def test_a_rank_of_another_step_is_named(copy_of, run, names):
    saved = copy_of(run)
    last = max(saved.rglob(names)).parent
    for file in min(saved.rglob(names)).parent.glob(names):
        shutil.copy(file, last)
    with pytest.raises(RefusedError, match=r"different steps: .*rank_0\S* is of step 2, and \S*rank_1\S* is of step 1"):
        Checkpoint.open(last)


def test_a_rank_left_over_from_a_larger_run_or_copied_from_its_neighbour_is_refused(copy_of):
    step = copy_of(ZERO3) / "global_step2"
    shutil.copy(step / OPTIMIZER.format(2), step / OPTIMIZER.format(3))
    with pytest.raises(RefusedError, match=f"{OPTIMIZER.format(3)} is of another save"):
        Checkpoint.open(step)
    actor = copy_of(FSDP) / "global_step_2" / "actor"
    shutil.copy(actor / "model_world_size_3_rank_1.pt", actor / "model_world_size_3_rank_2.pt")
    with pytest.raises(RefusedError, match="a copy of another rank's file"):
        Checkpoint.open(actor)


@pytest.mark.parametrize("name", ["mp_rank_01_model_states.pt", "layer_01-model_states.pt"])
def test_zero_with_other_kinds_of_parallelism_is_refused(copy_of, name):
    saved = copy_of(ZERO2)
    (saved / "global_step2" / name).touch()
    with pytest.raises(RefusedError, match="ds_to_universal"):
        Checkpoint.open(saved)


@pytest.mark.parametrize(
    ("run", "name"), [(ZERO3, MODEL.format(0)), (ZERO2, OPTIMIZER.format(0)), (FSDP, "model_world_size_3_rank_0.pt")]
)
def test_one_rank_alone_is_refused_under_any_name(runs, tmp_path, run, name):
    file = max((runs / run).rglob(name))
    for path in (file, shutil.copy(file, tmp_path / "weights.pt")):
        with pytest.raises(RefusedError, match="one rank"):
            Checkpoint.open(path)


def test_the_folder_above_a_run_points_to_it(runs):
    with pytest.raises(RefusedError, match="Try its subfolder actor"):
        Checkpoint.open(runs / FSDP / "saved" / "global_step_2")


def test_megatrons_settings_are_held_against_the_base(runs, copy_of):
    saved = copy_of(MEGATRON)
    base = Checkpoint.open(runs / MEGATRON / "base")
    torch.save({"args": argparse.Namespace(rotary_base=500000)}, saved / "common.pt")
    assert AutoConfig.for_model(**Checkpoint.open(saved, like=base).config).rope_parameters["rope_theta"] == 5e5
    torch.save({"args": argparse.Namespace(rotary_interleaved=True)}, saved / "common.pt")
    with pytest.raises(RefusedError, match="trained with rotary_interleaved"):
        Checkpoint.open(saved, like=base)


def test_the_report_tells_of_megatrons_padding(runs):
    plan = Checkpoint.open(runs / MEGATRON / "saved", like=runs / MEGATRON / "base").explain()
    assert "The last 5 rows of module.output_layer.weight" in str(plan)


def test_a_base_with_fewer_layers_does_not_take_a_part_of_megatrons_stacks(runs):
    base = Checkpoint.open(runs / MEGATRON / "base").drop("model.layers.1").with_config({"num_hidden_layers": 1})
    with pytest.raises(RefusedError, match="does not give the base's"):
        Checkpoint.open(runs / MEGATRON / "saved", like=base)


def test_a_nemo_archive_becomes_a_transformers_model(runs, tmp_path):
    shutil.copytree(runs / MEGATRON / "saved", tmp_path / "nemo" / "model_weights")
    sizes = {key: read_config(runs / MEGATRON / "base")[key] for key in ("hidden_size", "num_attention_heads")}
    (tmp_path / "nemo" / "model_config.yaml").write_text(json.dumps(sizes))
    archive = shutil.move(shutil.make_archive(tmp_path / "model", "tar", tmp_path / "nemo"), tmp_path / "model.nemo")
    assert_converts(runs / MEGATRON, tmp_path / "out", archive)
    assert not (tmp_path / "out" / "model_config.yaml").exists()
