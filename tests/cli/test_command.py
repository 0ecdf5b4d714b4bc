import json
import subprocess
import sys

import pytest
import torch

from benchmarks.measure import checkout_environment
from lazyckpt import Checkpoint
from lazyckpt.cli import main
from lazyckpt.storage.sizes import parse_size
from tests.support import assert_same_bits, computed, read_tensors, weights, write_checkpoint


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_steps_run_in_order_and_options_bind_to_the_step_before(run, llama, tmp_path):
    steps = "--quantize fp8-block --block-size 64 --exclude mlp --exclude layers.0"
    steps += " --dequantize --dtype fp32 --quantize fp8 --include down_proj"
    status, out, err = run(
        "convert", llama, tmp_path / "out", *steps.split(), "--select", "mlp", "--select", "q_proj", "--json"
    )
    expected = (
        Checkpoint.open(llama)
        .quantize("fp8-block", block_size=64, exclude=["mlp", "layers.0"])
        .dequantize("float32")
        .quantize("fp8", include="down_proj")
        .select("mlp", "q_proj")
    )
    (warning,) = err.splitlines()
    assert status == 0 and warning.startswith("lazyckpt: warning: There is no tensor for model.embed_tokens.weight")
    assert_same_bits(read_tensors(tmp_path / "out"), computed(expected))
    report = json.loads(out)
    assert report["tensors"].keys() == Checkpoint.open(llama).keys()
    assert report["tensors"]["lm_head.weight"] == "cast to float32; dropped"


def test_a_dry_run_explains_and_writes_nothing(run, llama, tmp_path):
    status, out, _ = run(
        "convert", llama, tmp_path / "out", "--quantize", "fp8", "--max-shard-size", "200 kb", "--dry-run"
    )
    assert status == 0
    assert "quantized to fp8: 14" in out
    assert "left alone, it is an embedding: model.embed_tokens.weight" in out
    assert "model-00001-of-" in out
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


def test_the_progress_bar_and_warnings_go_to_standard_error(run, llama, tmp_path):
    status, out, err = run("convert", llama, tmp_path / "out", "--quantize", "fp8-grok", "--progress")
    assert status == 0
    assert "Wrote" in out and "warning" not in out
    assert "warning: transformers ignores" in err and "Writing" in err and "kB" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize fp9", "Unknown format"),
        ("--exclude mlp --quantize fp8", "--exclude must come after"),
        ("--cast fp16 --dtype fp32", "--dtype must come after"),
        ("--fit 1GB", "For example: --quantize gguf --fit"),
        ("--cast fp16 --target vllm", "An unquantized model needs no --target"),
        ("--quantize q4_k_m --fit 1GB", "'q4_k_m' is not a family"),
        ("--quantize gguf --fit 1GB", "fit needs a calibration"),
        ("--max-memory 1MiB", "needs at least"),
        ("--threads 0", "threads: expected"),
        ("--revision main", "local path"),
        ("--create-pr", "hf://"),
    ],
)
def test_a_refusal_exits_with_2_and_no_traceback(run, llama, tmp_path, flags, message):
    status, out, err = run("convert", llama, tmp_path / "out", *flags.split())
    assert (status, out) == (2, "")
    assert message in err and "Traceback" not in err


def test_a_repeated_job_does_not_claim_to_have_written(run, llama, tmp_path):
    first, second = (run("convert", llama, tmp_path / "out")[1].splitlines()[-1] for _ in range(2))
    assert first.startswith("Wrote ") and second.startswith("Already written")


def test_verify_says_that_a_pass_does_not_mean_equal(run, llama, tmp_path):
    run("convert", llama, tmp_path / "out", "--quantize", "fp8")
    assert "such as a fine-tune" in run("verify", tmp_path / "out", llama)[1]
    assert run("verify", llama, llama)[1].endswith("\nOK\n")


def test_verify_exits_with_1_on_a_difference(run, llama, tmp_path):
    run("convert", llama, tmp_path / "out", "--quantize", "fp8")
    assert run("verify", tmp_path / "out", llama)[0] == 0
    status, out, _ = run("verify", tmp_path / "out", llama, "--min-cosine", "0.99999", "--json")
    assert status == 1
    assert len(json.loads(out)["failures"]) == 14


def test_inspect(run, llama, tmp_path):
    run("convert", llama, tmp_path / "out", "--quantize", "fp8")
    assert "fp8 (14 weights)" in run("inspect", tmp_path / "out")[1]
    described = json.loads(run("inspect", tmp_path / "out", "--json")[1])
    assert described["parameters"] == sum(tensor.numel() for tensor in read_tensors(llama).values())
    assert described["tensors"]["lm_head.weight"] == {"dtype": "bfloat16", "shape": [96, 128], "bytes": 24576}


def test_names_from_a_file_print_as_text(run, tmp_path):
    name = "[bold]\x1b[2J\u202ea\n.weight"
    source = write_checkpoint(tmp_path / "in", {name: torch.full((2, 2), torch.nan)})
    for arguments in (["inspect", source], ["convert", source, tmp_path / "out", "--quantize", "fp8"]):
        _, out, err = run(*arguments)
        assert r"[bold]\x1b[2J\u202ea\n.weight" in out + err
        assert "\x1b" not in out + err


@pytest.mark.parametrize(
    ("text", "size"),
    [("5GB", 5 * 10**9), ("5 gb", 5 * 10**9), ("5GiB", 5 << 30), ("1.5 MiB", 3 << 19), ("2G", 2 * 10**9), ("512", 512)],
)
def test_size_spellings(text, size):
    assert parse_size(text, "size") == size


def test_a_local_cpu_job_imports_nothing_heavy(llama, tmp_path):
    program = f"""
import sys
from lazyckpt.cli import main
steps = "--quantize fp8 --dequantize --fake-quantize nf4-nemo --quantize nvfp4 --draft-head eagle3".split()
assert main(["convert", {str(llama)!r}, {str(tmp_path / "out")!r}, *steps]) == 0
print(sorted({{"torch", "numba", "ml_dtypes", "huggingface_hub", "triton", "zarr", "dask"}} & sys.modules.keys()))
"""
    child = subprocess.run(
        [sys.executable, "-c", program], env=checkout_environment(), capture_output=True, text=True, check=True
    )
    assert child.stdout.endswith("[]\n")


def test_verify_plans_and_warnings_print_names_as_text(tmp_path, capsys):
    name = "[bold]\x1b[2J\u202ea.weight"
    first = write_checkpoint(tmp_path / "first", {name: torch.full((2, 3), 1e9), "b.weight": weights(128, 128)})
    second = write_checkpoint(tmp_path / "second", {name: -torch.ones(2, 3), "b.weight": weights(128, 128)})
    for arguments in (
        ["verify", first, second],
        ["convert", first, tmp_path / "a", "--quantize", "fp8-block", "--dry-run"],
        ["convert", first, tmp_path / "b", "--cast", "fp16"],
    ):
        main(list(map(str, arguments)))
        text = "".join(capsys.readouterr())
        assert r"[bold]\x1b[2J\u202ea" in text and "\x1b" not in text, arguments


@pytest.mark.parametrize("command", ["convert", "inspect", "verify"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out


def test_json_output_has_no_bare_infinity_or_nan(run, tmp_path):
    limits = [0.0, float("inf"), float("-inf"), float("nan")]
    source = write_checkpoint(tmp_path / "in", {"w": torch.tensor([1.0, 2.0])}, {"limits": limits})
    broken = write_checkpoint(tmp_path / "broken", {"w": torch.tensor([torch.inf, torch.nan])})
    commands = [
        ["inspect", source],
        ["check", source],
        ["verify", broken, source],
        ["verify", source, source, "--max-error", "inf"],
        ["convert", source, tmp_path / "out"],
    ]
    printed = [json.loads(run(*command, "--json")[1], parse_constant=pytest.fail) for command in commands]
    assert printed[0]["config"]["limits"] == [0.0, "Infinity", "-Infinity", "NaN"]
