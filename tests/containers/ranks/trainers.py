"""Trains tiny models with DeepSpeed, FSDP and Megatron on CPU processes, and saves them as those trainers do.

    python -m tests.containers.ranks.trainers FOLDER RUN...

A run is named by its trainer, its number of ranks and its options, as in `zero3-2-tied`.
Each run leaves, in FOLDER/RUN: `base`, the model before training; `saved`, the trainer's checkpoint; and `truth.pt`,
with the trained model's logits and what the trainer's own tool makes of the checkpoint.
"""

import contextlib
import importlib
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.measure import ROOT
from tests.support import logits

PACKAGES = ROOT / ".venv-deepspeed"
# No size divides by both two and three, and the widths divide by neither.
SIZES = {
    "hidden_size": 35,
    "intermediate_size": 53,
    "head_dim": 8,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "vocab_size": 67,
    "initializer_range": 0.2,
}
TOKENS = torch.arange(1, 13)[None] * 5
FROZEN = "layers.0.mlp.up_proj"


def train(folder, runs):
    """Does the runs in other processes, since DeepSpeed patches torch and changes what transformers imports."""
    assert PACKAGES.is_dir(), "run `make setup`"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "kernels", PACKAGES])),
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }
    command = [sys.executable, "-m", "tests.containers.ranks.trainers", str(folder), *runs]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-5000:]


def new_model(options):
    import transformers

    torch.manual_seed(0)
    if "experts" in options:
        config = transformers.MixtralConfig(**SIZES, num_local_experts=5, experts_implementation="eager")
    else:
        config = transformers.LlamaConfig(**SIZES, tie_word_embeddings="tied" in options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not ("frozen" in options and FROZEN in name)
    return model


def loss_of(model, step):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    tokens = torch.randint(SIZES["vocab_size"], (1, 24), generator=generator)
    return model(input_ids=tokens, labels=tokens).loss


def with_deepspeed(model, saved, stage, options):
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [parameter for parameter in trained if parameter.ndim == rank]} for rank in (2, 1)]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": "bf16" in options},
        # The buckets are gigabytes by default. Small subgroups give stage 3 more flat tensors than there are groups.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000},
    }
    if stage == 3:
        config["zero_optimization"]["sub_group_size"] = 3000
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config)
    for step in range(2):
        engine.backward(loss_of(engine, step))
        engine.step()
        engine.save_checkpoint(saved)
    engine.eval()
    return {"logits": logits(engine), "tensors": get_fp32_state_dict_from_zero_checkpoint(saved)}


def with_fsdp(model, saved, options):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    rank = dist.get_rank()
    ranks = dist.get_world_size()
    if "hybrid" in options:
        mesh = init_device_mesh("cpu", (2, ranks // 2), mesh_dim_names=("ddp", "fsdp"))
    else:
        mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("fsdp",))
    config = model.config
    if "classic" in options:
        layers = ModuleWrapPolicy([type(model.model.layers[0])])
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=layers, device_mesh=mesh, device_id=torch.device("cpu")
        )
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    else:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
    for step in range(2):
        loss_of(model, step).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        # The files of verl's FSDPCheckpointManager.
        actor = saved / f"global_step_{step + 1}" / "actor"
        actor.mkdir(parents=True, exist_ok=True)
        extra_state = {"lr_scheduler": scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state()}}
        states = {"model": model.state_dict(), "optim": optimizer.state_dict(), "extra_state": extra_state}
        for kind, state in states.items():
            torch.save(state, actor / f"{kind}_world_size_{ranks}_rank_{rank}.pt")
        if rank == 0:
            config.save_pretrained(actor / "huggingface")
    if "classic" not in options:
        weights, moments = get_state_dict(model, optimizer)
        checkpoint.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=saved / "distributed")
    tensors = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    return {"logits": logits(model.eval()), "tensors": tensors}


def with_megatron(saved, options):
    """Megatron Core's own model, split by tensor, with random weights. It has to be told that the GPU is the CPU."""
    import transformers
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    tensor_parallel.get_cuda_rng_tracker().__class__.fork = lambda *_: contextlib.nullcontext()
    # Its own helper process would be spawned, and spend seconds on imports.
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    ranks = dist.get_world_size()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=ranks)

    sizes = SIZES | {"hidden_size": 48, "intermediate_size": 54, "num_attention_heads": 12, "num_key_value_heads": 6}
    sizes |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": "tied" in options}
    model_type = next((name for name in ("qwen2", "qwen3") if name in options), "llama")
    config = TransformerConfig(
        num_layers=sizes["num_hidden_layers"],
        hidden_size=sizes["hidden_size"],
        ffn_hidden_size=sizes["intermediate_size"],
        num_attention_heads=sizes["num_attention_heads"],
        num_query_groups=sizes["num_key_value_heads"],
        kv_channels=sizes["head_dim"],
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=model_type == "qwen2",
        qk_layernorm=model_type == "qwen3",
        use_cpu_initialization=True,
        tensor_model_parallel_size=ranks,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=config.qk_layernorm),
        vocab_size=72,  # Padded, as Megatron does.
        max_sequence_length=32,
        position_embedding_type="rope",
        parallel_output=False,
        share_embeddings_and_output_weights="tied" in options,
    ).eval()
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        is_norm = "norm" in name  # The same on every rank.
        generator = torch.Generator().manual_seed(seed if is_norm else seed + 1000 * dist.get_rank())
        parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator) + is_norm
    saved.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save({"model": model.sharded_state_dict(prefix="module.")}, saved)

    hidden = torch.ones(1, 1, 12, 12, dtype=torch.bool).triu(1)
    with torch.no_grad():
        found = model(TOKENS, torch.arange(12)[None], hidden)[..., : sizes["vocab_size"]]
    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    return base, {"logits": found}


def work(rank, folder, ranks, runs):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in place.items()})
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous-{ranks}", rank=rank, world_size=ranks)
    for run in runs:
        trainer, _, *options = run.split("-")
        saved = folder / run / "saved"
        if trainer == "megatron":
            base, truth = with_megatron(saved, options)
        elif trainer == "fsdp":
            base = new_model(options)
            truth = with_fsdp(new_model(options), saved, options)
        else:
            base = new_model(options)
            truth = with_deepspeed(new_model(options), saved, int(trainer.removeprefix("zero")), options)
        # transformers saves on the first rank alone.
        base.save_pretrained(folder / run / "base")
        if rank == 0:
            torch.save(truth, folder / run / "truth.pt")
    dist.barrier()
    dist.destroy_process_group()


def main(folder, *runs):
    # Imported once, and shared by forking.
    modules = ["transformers.models.llama.modeling_llama", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
    for module in modules:
        importlib.import_module(module)
    # Its shared-memory shortcut for collectives takes a minute to compile. Gloo does the same work.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None

    # Megatron's runs come last, since they patch torch.
    for ranks in sorted({int(run.split("-")[1]) for run in runs}):
        own = [run for run in runs if int(run.split("-")[1]) == ranks]
        own.sort(key=lambda run: run.startswith("megatron"))
        torch.multiprocessing.start_processes(work, (Path(folder), ranks, own), nprocs=ranks, start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
