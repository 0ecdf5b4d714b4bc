"""A real model from a loopback Hub to eight variants on it, in one command."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from benchmarks.measure import LAZYCKPT, measure
from benchmarks.scale import watching
from lazyckpt import Checkpoint
from tests import llama_cpp
from tests.cards.reading import ReadCard
from tests.containers.gguf.models import PROSE
from tests.storage.hub.loopback import LoopbackHub
from tests.support import load_model

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")]

QUESTION = "What is the capital of France? Answer in one sentence."
GGUFS = {"q8_0": "Q8_0", "q6_k": "Q6_K", "q4_k_m": "Q4_K_M", "iq4_xs": "IQ4_XS", "gguf@5bpw": "5bpw"}
FOLDERS = {"mlx@6bpw": "mlx-6bpw", "fp8": "fp8", "int4": "int4"}
OF_THE_FAMILY = ("README.md", "release.json", "kl.png", ".gitattributes")


@pytest.fixture(scope="module")
def granite():
    patterns = ["*.json", "*.txt", "*.jinja", "*.md", "model.safetensors"]
    return Path(snapshot_download("ibm-granite/granite-4.0-350m", allow_patterns=patterns))


def own_flags(variant, calibration):
    format, _, fit = variant.partition("@")
    calibrated = [] if variant in ("q8_0", "fp8") else ["--calibration", calibration]
    return ["--quantize", format, *(["--fit", fit] if fit else []), *calibrated]


def model_files(hub, repo):
    return {path: data for path, data in hub.files(repo).items() if path not in OF_THE_FAMILY}


def digests(files):
    return {path: (len(data), zlib.crc32(data)) for path, data in files.items()}


def answer_of_transformers(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)
    ids = load_model(folder).generate(torch.tensor([prompt["input_ids"]]), max_new_tokens=10, do_sample=False)
    return tokenizer.decode(ids[0])


def answer_of_mlx(folder):
    import mlx_lm

    model, tokenizer = mlx_lm.load(folder)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    return mlx_lm.generate(
        model, tokenizer, tokenizer.apply_chat_template(chat, add_generation_prompt=True), max_tokens=10
    )


def test_eight_variants_from_one_download_equal_their_own_converts_and_run(granite, tmp_path):
    calibration, home, own = tmp_path / "calibration.safetensors", tmp_path / "home", tmp_path / "own"
    Checkpoint.open(granite).calibrate("builtin", samples=8).save(calibration)
    with LoopbackHub() as hub:
        hub.add("org/granite", granite)
        source_bytes = sum(map(len, hub.files("org/granite").values()))
        environment = hub.environment(home, xet=True)  # Without Xet, an upload waits on the disk.
        command = [*LAZYCKPT, "release", "org/granite", "hf://me/granite-{variant}", "--max-memory", "4GiB", "--json"]
        command += ["--variants", ",".join(GGUFS | FOLDERS), "--calibration", calibration]
        with watching(home, hub) as disk:
            run = measure(command, environment)
        downloaded = sum(request.sent for request in hub.seen("download"))
        print(f"Downloaded {downloaded / source_bytes:.3f} of the source, in {run.seconds:.0f} s.")
        print(f"Peak memory {run.peak_mib:.0f} MiB, and disk {max(disk) >> 20} MiB.")
        assert downloaded <= 1.1 * source_bytes and max(disk) < source_bytes / 4

        (tmp_path / "held-out.txt").write_text(PROSE[:1500])
        run = measure([*command, "--data", tmp_path / "held-out.txt"], environment)
        builds = {build["variant"]: build for build in json.loads(run.stdout)["builds"]}
        assert not any(build["is_new"] for build in builds.values())
        assert builds["q8_0"]["kl"] < builds["q6_k"]["kl"] < builds["q4_k_m"]["kl"]
        ggufs = hub.files("me/granite-GGUF")
        assert ReadCard(ggufs["README.md"]).table.keys() == builds.keys() and "imatrix.gguf" in ggufs
        for name in OF_THE_FAMILY:
            (tmp_path / name).write_bytes(ggufs[name])

        def converted(variant, path):
            """The files of a variant's own convert. It goes to the Hub too, where a GGUF's header has no checksum."""
            flags = own_flags(variant, calibration)
            measure([*LAZYCKPT, "convert", "org/granite", f"hf://me/own{path}", *flags], hub.environment(home))
            files = model_files(hub, "me/own")
            del hub.repos["me/own"]
            shutil.rmtree(own, ignore_errors=True)
            own.mkdir()
            for name, data in files.items():
                (own / name).write_bytes(data)
            return files

        for variant, ending in GGUFS.items():
            name = f"granite-{ending}.gguf"
            assert digests(converted(variant, f"/{name}"))[name] == digests(ggufs)[name], variant
            arguments = "-m", own / name, "--jinja", "-st", "-p", QUESTION, "--temp", 0, "-c", 512, "-n", 20
            assert "Paris" in llama_cpp.run("completion", *arguments)[0], variant
        for variant, name in FOLDERS.items():
            assert digests(converted(variant, "")) == digests(model_files(hub, f"me/granite-{name}")), variant
            assert "Paris" in (answer_of_mlx if variant.startswith("mlx") else answer_of_transformers)(own), variant
