"""`diff` finds what was changed, wherever it was, and nothing else."""

import json
import math
import random
import re
import sys
from xml.etree import ElementTree

import matplotlib as mpl
import pytest
import torch

from benchmarks.measure import LAZYCKPT, measure
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from tests.containers.gguf.models import write_llama
from tests.inference.support import random_ids, saved, write_reader
from tests.support import llama_tensors, weights, write_checkpoint
from tools.transformers_loading import save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")


def drawn(diff, module):
    """The characters of a module's row, as a reader without colours sees them."""
    lines = (line.split()[1:] for line in str(diff).splitlines() if line.startswith(f"  {module} "))
    return "".join(word for words in lines for word in words if not word.endswith("%"))


@pytest.mark.parametrize("seed", range(6))
def test_seeded_changes_show_in_their_cells_by_their_size(seed):
    chance = random.Random(seed)
    layers = chance.choice([3, 12, 61])
    tensors, config = llama_tensors(hidden=8, mlp=16, layers=layers, dtype=torch.float32)
    names = {layer: f"model.layers.{layer}.mlp.up_proj.weight" for layer in chance.sample(range(layers), 3)}
    sizes = dict(zip(names, (0.001, 0.02, 0.4), strict=True))
    changed = tensors | {names[layer]: tensors[names[layer]] * (1 + size) for layer, size in sizes.items()}

    diff = Checkpoint.from_tensors(changed, config=config).diff(Checkpoint.from_tensors(tensors, config=config))

    digits = dict(zip(names, "159", strict=True))
    assert drawn(diff, "mlp.up_proj") == "".join(digits.get(layer, ".") for layer in range(layers))
    assert drawn(diff, "mlp.down_proj") == "." * layers
    found = {row["layer"]: row["relative_error"] for row in diff.rows() if row["state"] == "differs"}
    assert found == pytest.approx(sizes, rel=1e-3)
    ours, theirs = (torch.cat([each.flatten() for each in side.values()]) for side in (changed, tensors))
    assert diff.overall.relative_error == pytest.approx(float((ours - theirs).norm() / theirs.norm()), rel=1e-4)
    assert diff.identical == len(tensors) - 3
    assert re.sub(r"\x1b\[[\d;]*m", "", diff.to_text(color=True)) == str(diff) != diff.to_text(color=True)


def test_weights_that_cannot_be_measured_get_marks(tmp_path, capsys):
    a = {f"layers.{layer}.w.weight": weights(8, 8) for layer in (0, 1, 3, 4)}
    b = {f"layers.{layer}.w.weight": weights(8, 8) for layer in (0, 2, 3, 4)} | {"layers.3.w.weight": weights(4, 8)}
    a["layers.4.w.weight"][0, 0] = torch.nan
    paths = [str(write_checkpoint(tmp_path / name, tensors)) for name, tensors in (("a", a), ("b", b))]

    assert drawn(Checkpoint.open(paths[0]).diff(paths[1]), "w") == ".AB#!"
    assert main(["diff", *paths, "--json", "--plot", str(tmp_path / "marks.png")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["only_in_a"], result["only_in_b"]) == (["layers.1.w.weight"], ["layers.2.w.weight"])
    assert result["mismatched"] == {"layers.3.w.weight": {"a": "[8, 8]", "b": "[4, 8]"}}
    assert (result["identical"], result["tensors"]["layers.4.w.weight"]["state"]) == (1, "NaN or infinity")


def test_models_with_nothing_in_common_are_compared_too(llama, tmp_path):
    diff = Checkpoint.from_tensors({"x": weights(4)}).diff(llama, plot=tmp_path / "none.pdf")
    assert (diff.only_in_a, len(diff.only_in_b), diff.tensors) == (["x"], len(Checkpoint.open(llama)), {})
    assert "A has no config" in str(diff) and (tmp_path / "none.pdf").read_bytes().startswith(b"%PDF")


def test_settings_and_text_that_differ_are_listed_and_other_spellings_are_not(tmp_path):
    a, b = write_reader(tmp_path / "a", template="x" * 80 + "[user]"), write_reader(tmp_path / "b", "x" * 80 + "<user>")

    def edit(path, **changes):
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))

    edit(a / "config.json", rope_theta=5e5, hidden_act="silu", max_position_embeddings=99, eos_token_id=[7, 3])
    edit(b / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5}, rms_norm_eps=0.1)
    edit(b / "generation_config.json", eos_token_id=3, temperature=0.7, transformers_version="4")
    (a / "tokenizer.json").write_text((a / "tokenizer.json").read_text().replace("<s>", "<t>"))

    diff = Checkpoint.open(a).diff(b)

    assert diff.settings == {"max_position_embeddings": (99, 2048), "rms_norm_eps": (1e-6, 0.1)}
    assert diff.tokens == {256: ("<t>", "<s>")}
    assert diff.text.keys() == {"stop_ids", "chat_template", "generation_config.temperature"}
    assert diff.text["stop_ids"] == ([3, 7], [3])
    assert re.search(r"chat_template, from character 65: 'x+\[user\]' in A, 'x+<user>' in B", str(diff))
    assert "No difference was found" in str(Checkpoint.open(a).diff(a))


@pytest.mark.parametrize("name", ["q8_0.gguf", "mlx", "int4"])
def test_a_build_differs_from_its_source_only_by_its_rounding(tmp_path, name):
    write_llama(tmp_path / "source", 128, 256)
    source = Checkpoint.open(tmp_path / "source")
    options = {"method": "gptq", "calibration": random_ids()} if name == "int4" else {}
    build = Checkpoint.open(saved(source.quantize(name.partition(".")[0], **options), tmp_path / name))
    diff = build.diff(source)
    assert diff.tensors == build.verify(source).tensors and 0 < diff.overall.relative_error < 0.2
    assert (diff.only_in_a, diff.only_in_b, diff.mismatched, diff.settings, diff.tokens) == ([], [], {}, {}, {})


def test_a_layers_experts_share_a_cell(tmp_path):
    source = Checkpoint.open(save_tiny("qwen3_moe", tmp_path / "moe"))
    names = [name for name in source if re.search(r"layers\.1\..*experts\.\d+\.up_proj", name)]
    diff = source.with_tensors({names[0]: 2 * source[names[0]].torch()}).diff(source)
    norms = [float(source[name].torch().double().norm()) for name in names]
    assert drawn(diff, "mlp.experts.*.up_proj").strip(".") == "9"
    assert f"9 {100 * norms[0] / math.hypot(*norms):.3g}%" in str(diff)


def test_a_language_model_has_the_settings_of_the_multimodal_one_that_it_came_from(tmp_path):
    source = Checkpoint.open(save_tiny("llava", tmp_path / "llava"))
    assert source.text_only().with_config({"rms_norm_eps": 0.5}).diff(source).settings.keys() == {
        "model_type",
        "rms_norm_eps",
    }


def test_names_stay_text_in_the_terminal_and_the_picture(tmp_path):
    name = "$\\frac{$<b>\x1b[2J雪"
    a, b = ({f"{name}.0.{name}": weights(8, seed=seed), name * seed: weights(8)} for seed in (1, 2))
    diff = Checkpoint.from_tensors(a, config={name: name}).diff(Checkpoint.from_tensors(b, config={name: 1}))
    assert "\x1b" not in str(diff) and "\x1b[2J" not in diff.to_text(color=True) and len(diff.settings) == 1
    with mpl.rc_context({"svg.fonttype": "none", "text.usetex": True}):
        diff.plot(tmp_path / "names.svg")
    assert "$\\frac{$<b>\\x1b[2J雪" in ElementTree.parse(tmp_path / "names.svg").getroot().itertext()


def test_a_picture_that_cannot_be_made_is_refused_before_the_other_model_is_opened(llama, tmp_path, monkeypatch):
    source = Checkpoint.open(llama)
    for plot, message in (("a.txt", "ends in .png"), (True, "ends in"), (tmp_path / "no" / "a.png", "existing local")):
        with pytest.raises(RefusedError, match=message):
            source.diff(tmp_path / "absent", plot=plot)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(RefusedError, match="pip install 'matplotlib"):
        source.diff(tmp_path / "absent", plot=tmp_path / "a.png")


def test_the_largest_map_is_cut_and_drawn_under_the_cap(tmp_path):
    names = [f"{stack}.{layer}.{'m' * 40}{module}" for stack in "abcdefg" for layer in range(160) for module in (0, 1)]
    names += [f"{stack}.0.{'m' * 40}{module}" for stack in "abcdefg" for module in range(40)]
    a, b = (
        write_checkpoint(tmp_path / str(step), {name: weights(8, seed=step) for name in names[::step]})
        for step in (1, 2)
    )
    run = measure([*LAZYCKPT, "diff", a, b, "--plot", tmp_path / "a.png", "--max-memory", "300MiB"])
    assert run.peak_mib <= 300 and "are not drawn" in run.stdout and len(run.stdout.splitlines()) < 650
