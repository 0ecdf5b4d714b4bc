"""`mmproj` files: their values in libmtmd and beside the converter's, and the pair of files as one output."""

import contextlib
import json
import os
import shutil

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, JobError, LazyCkptWarning, RefusedError, verify_checksums
from lazyckpt.containers.gguf.header import typed
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.table import MULTIMODAL
from lazyckpt.namings.gguf.towers.blueprint import TOWERS, TowerBlueprint
from lazyckpt.storage.remote import s3 as s3_client
from lazyckpt.storage.staging import Staging
from tests import llama_cpp
from tests.containers.gguf import towers
from tests.containers.gguf.models import sampled, write_model
from tests.containers.gguf.towers import TOLERANCE, error_in_llama_cpp, write_multimodal
from tests.settings_judge import FAULTS, Outcome, config_from
from tests.storage.s3_server import s3, s3_server  # noqa: F401
from tests.support import read_config, read_files

TYPES = [model_type for model_type in TOWERS if model_type in MULTIMODAL]
SPLITS = {"max_shard_size": "300kB"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_multimodal(tmp_path_factory.mktemp("towers") / "source", "smolvlm")


@pytest.fixture
def source(folder):
    return Checkpoint.open(folder)


def tiny_model(model_type):
    return towers.tiny_model(config_from(towers.tiny_settings(model_type)))


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [
        *((name, "published") for name in TYPES),
        # Qwen4-Exp's language model is taken only with its n-gram table in pieces, as published.
        *(pytest.param(name, "loaded", marks=pytest.mark.sweep) for name in TYPES if name != "qwen4_exp"),
    ],
)
def test_libmtmd_gives_transformers_features(model_type, layout, tmp_path):
    source = Checkpoint.open(write_multimodal(tmp_path / "source", model_type, as_loaded=layout == "loaded"))
    report = source.save(tmp_path / "m.gguf")
    assert error_in_llama_cpp(tmp_path / "m.gguf", tiny_model(model_type)) < TOLERANCE
    for name, fate in report.plan.tensors.items():
        is_tower = any(word in name for word in ("vis", "projector", "connector")) and ".head." not in name
        assert is_tower == fate.startswith("written in the mmproj file")
    comparison = Checkpoint.open(tmp_path / "m.gguf").verify(source, max_error=1e-6)
    assert comparison and "mmproj/v.patch_embd.weight" in comparison.tensors


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("model_type", sampled(TYPES, "qwen3_vl"))
def test_each_setting_of_a_tower_is_followed_or_refused_by_name(model_type):
    findings = list(towers.judge(model_type))
    assert findings[0].outcome is Outcome.FOLLOWED
    assert [str(finding) for finding in findings if finding.outcome in FAULTS] == []


@pytest.mark.parametrize("model_type", sampled([name for name in TYPES if "moe" not in name], "qwen3_vl", "mistral3"))
def test_the_tensors_and_keys_are_the_converters(model_type, tmp_path):
    source = write_multimodal(tmp_path / "source", model_type)
    if model_type == "gemma3":  # As published, which is all that the converter reads.
        renamed = Checkpoint.open(source).rename(lambda name: name.replace("tower.", "tower.vision_model."))
        renamed.save(source := tmp_path / "published")
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    keys, tensors = llama_cpp.read(tmp_path / "mmproj-m.gguf")
    their_keys, theirs = llama_cpp.read(llama_cpp.convert_projector(source, tmp_path / "theirs.gguf"))
    # The converter skips the embedding from which this row comes, though libmtmd needs it.
    assert tensors.keys() - theirs.keys() <= {"v.token_embd.img_break"}
    for name, (kind, shape, data) in theirs.items():
        assert tensors[name][1] == shape
        assert np.array_equal(tensors[name][2].astype(data.dtype), data), (name, kind)
    # The converter takes some towers' epsilon from another setting, and gives Qwen2-VL a width that nothing reads.
    skipped = ["clip.vision.projector_type"]  # Another spelling of clip.projector_type.
    if model_type.startswith(("qwen3", "qwen4", "gemma4")):
        skipped.append("clip.vision.attention.layer_norm_epsilon")
    if model_type == "qwen2_vl":
        skipped.append("clip.vision.feed_forward_length")
    shared = [key for key in their_keys if key.startswith("clip.") and key not in skipped]
    assert {key: keys.get(key) for key in shared} == {key: their_keys[key] for key in shared}


@pytest.mark.parametrize("model_type", sampled(TYPES, "gemma3", "mistral3"))
def test_a_tower_keeps_its_16_bits_under_a_mix(model_type, tmp_path):
    source = Checkpoint.open(write_multimodal(tmp_path / "source", model_type, torch.bfloat16))
    source.quantize("q8_0").save(tmp_path / "m.gguf")
    _, tensors = llama_cpp.read(tmp_path / "mmproj-m.gguf")
    assert (tensors["v.blk.0.ffn_up.weight"][0], tensors["v.patch_embd.weight"][0]) == ("BF16", "F32")
    assert error_in_llama_cpp(tmp_path / "m.gguf", tiny_model(model_type).bfloat16().float()) < 0.03
    assert Checkpoint.open(tmp_path / "m.gguf").verify(source)


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"min_pixels": 64, "max_pixels": 999, "size": {"longest_edge": 5}}, {"min_pixels": 64, "max_pixels": 999}),
        ({"size": {"shortest_edge": 64, "longest_edge": 999}}, {"min_pixels": 64, "max_pixels": 999}),
        ({"image_mean": 127.5, "image_std": 63.75, "do_rescale": False}, {"mean": [0.5] * 3, "std": [0.25] * 3}),
        ({"do_normalize": False}, {"mean": [0.0] * 3, "std": [1.0] * 3}),
        ({"image_std": [1, 0, 1]}, "image_std in preprocessor_config.json"),
        ({"image_mean": "grey"}, "image_mean in preprocessor_config.json"),
        ({"max_pixels": 2**40}, "max_pixels in preprocessor_config.json"),
    ],
)
def test_the_image_processors_settings_travel(processor, expected, tmp_path):
    source = write_multimodal(tmp_path / "source", "qwen2_vl")
    (source / "preprocessor_config.json").write_text(json.dumps(processor))
    if isinstance(expected, str):
        with pytest.raises(RefusedError, match=f"{expected}.*--text-only"):
            Checkpoint.open(source).save(tmp_path / "m.gguf")
        return
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    keys, _ = llama_cpp.read(tmp_path / "mmproj-m.gguf")
    assert {name: keys[f"clip.vision.image_{name}"] for name in expected} == expected


def test_without_an_image_processor_the_tower_is_left_out_and_reported(folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("preprocessor_config.json"))
    with pytest.warns(LazyCkptWarning, match="needs the model's preprocessor_config.json"):
        Checkpoint.open(bare).save(tmp_path / "out" / "m.gguf")
    assert os.listdir(tmp_path / "out") == ["m.gguf"]


def test_gemma_4s_audio_tower_is_left_out_and_reported(tmp_path):
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    model = towers.tiny_model(config_from(towers.tiny_settings("gemma4") | {"audio_config": audio}))
    model.save_pretrained(tmp_path / "source")
    with pytest.warns(LazyCkptWarning, match=r"leaves out model\.audio_tower"):
        Checkpoint.open(towers.add_processor(tmp_path / "source", model.config)).save(tmp_path / "m.gguf")
    assert error_in_llama_cpp(tmp_path / "m.gguf", model) < TOLERANCE


@pytest.mark.parametrize("model_type", TYPES)
def test_nonsense_in_any_setting_is_refused_or_gives_keys_that_a_gguf_holds(model_type):
    config = config_from(towers.tiny_settings(model_type)).to_dict()
    processor = dict.fromkeys(("size", "max_image_size"), 16) | towers.COLOURS
    language = Settings(config["text_config"])
    for junk in (None, -1, 0, 2**31 - 1, 10**400, 1e-40, float("nan"), "x", True, [], [[]], [-1], {}, {"x": []}):
        cases = [(config | {key: junk}, processor) for key in config.keys() - {"model_type"}]
        vision = config["vision_config"]
        cases += ((config | {"vision_config": vision | {key: junk}}, processor) for key in vision)
        cases += ((config, processor | {key: junk}) for key in (*processor, "rescale_factor", "min_pixels"))
        for whole, pictures in cases:
            with contextlib.suppress(RefusedError):
                keys = TowerBlueprint(TOWERS[model_type], whole, language, Settings(pictures)).keys
                assert all(isinstance(value, str) or np.isfinite(typed(value)).all() for value in keys.values())


def test_a_tower_that_llama_cpp_would_misread_is_refused(source, folder, tmp_path):
    vision = read_config(folder)["vision_config"] | {"hidden_act": "relu"}
    with pytest.raises(RefusedError, match=r"hidden_act among .*--text-only"):
        source.with_config({"vision_config": vision}).save(tmp_path / "m.gguf")
    with pytest.raises(RefusedError, match=r"lacks vision_model\.post_layernorm\.bias"):
        source.drop("*.post_layernorm.bias").save(tmp_path / "m.gguf")


@pytest.mark.filterwarnings("ignore:The GGUF leaves out")
@pytest.mark.parametrize("model_type", sampled(MULTIMODAL, "qwen3_vl_moe", "glm4v", "gemma3"))
def test_text_only_gives_the_same_language_file(model_type, tmp_path):
    source = Checkpoint.open(write_model(tmp_path / "source", model_type))
    source.quantize("q8_0").save(tmp_path / "whole.gguf")
    report = source.text_only().quantize("q8_0").save(tmp_path / "text.gguf")
    assert not any("vision_" in warning or "visual" in warning for warning in report.warnings)
    files = []
    for name in ("whole.gguf", "text.gguf"):
        keys, tensors = llama_cpp.read(tmp_path / name)
        keys = {key: value for key, value in keys.items() if not key.startswith("lazyckpt.")}
        files.append((keys, {name: data.tobytes() for name, (_, _, data) in tensors.items()}))
    assert files[0] == files[1]


def test_text_only_writes_no_mmproj_and_no_folder_that_transformers_cannot_load(source, tmp_path):
    source.text_only().save(tmp_path / "out" / "m.gguf")
    assert os.listdir(tmp_path / "out") == ["m.gguf"]
    with pytest.raises(RefusedError, match="no class that runs a glm4v_text model"):
        Checkpoint.open(write_model(tmp_path / "glm", "glm4v")).text_only().save(tmp_path / "text")


def test_builds_share_a_folder_and_overwrite_covers_both_files(source, tmp_path):
    source.quantize("q8_0").save(tmp_path / "m-q8.gguf")
    assert Checkpoint.open(tmp_path).verify(source)
    source.save(tmp_path / "m.gguf")
    assert sorted(os.listdir(tmp_path)) == ["m-q8.gguf", "m.gguf", "mmproj-m-q8.gguf", "mmproj-m.gguf"]
    before = read_files(tmp_path)
    (tmp_path / "m.gguf").unlink()
    (tmp_path / "mmproj-m.gguf").write_bytes(b"another's")
    with pytest.raises(RefusedError, match=r"mmproj-m\.gguf already exists"):
        source.save(tmp_path / "m.gguf")
    source.save(tmp_path / "m.gguf", overwrite=True)
    assert read_files(tmp_path) == before


def test_a_file_of_another_job_never_passes_for_half_of_the_pair(source, tmp_path):
    source.save(tmp_path / "m.gguf")
    before = read_files(tmp_path)
    with pytest.raises(RefusedError, match=r"^mmproj-m\.gguf lies beside"):
        source.text_only().save(tmp_path / "m.gguf", overwrite=True)
    with pytest.raises(RefusedError, match=r"^m\.gguf lies beside"):
        source.save(tmp_path / "m.gguf", overwrite=True, **SPLITS)
    assert read_files(tmp_path) == before


def test_a_link_or_a_towers_name_is_refused_as_the_output(source, tmp_path):
    source.save(tmp_path / "other" / "m.gguf")
    (tmp_path / "m.gguf").symlink_to(tmp_path / "other" / "x.gguf")
    with pytest.raises(RefusedError, match="is a link"):
        source.save(tmp_path / "m.gguf", overwrite=True)
    with pytest.raises(RefusedError, match="would hold the language model"):
        source.save(tmp_path / "mmproj-f16.gguf")


def test_verify_finds_damage_in_the_mmproj(source, tmp_path):
    source.save(tmp_path / "m.gguf")
    assert verify_checksums(tmp_path / "m.gguf").checked == ["m.gguf", "mmproj-m.gguf"]
    projector = tmp_path / "mmproj-m.gguf"
    projector.write_bytes(projector.read_bytes()[:-4096] + bytes(4096))
    assert list(verify_checksums(tmp_path / "m.gguf").failures) == ["mmproj-m.gguf"]
    assert list(Checkpoint.open(tmp_path / "m.gguf").verify(source).failures) == ["mmproj/mm.model.fc.weight"]
    diff = Checkpoint.open(tmp_path / "m.gguf").diff(source)
    assert "mmproj/v.blk" in str(diff) and diff.tensors["mmproj/mm.model.fc.weight"].max_absolute_error
    assert (diff.only_in_a, diff.only_in_b, diff.text, diff.tokens) == ([], [], {}, {})


@pytest.mark.parametrize("options", [{}, SPLITS])
def test_on_a_disk_the_model_appears_only_with_its_mmproj_and_resumes(source, options, tmp_path, monkeypatch):
    source.save(tmp_path / "clean" / "m.gguf", **options)
    expected = read_files(tmp_path / "clean")
    target = tmp_path / "out" / "m.gguf"
    real = os.replace

    def stopping(old, new):
        if new == target.with_name(min(expected)):
            raise KeyboardInterrupt
        real(old, new)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", stopping)
        source.save(target, **options)
    assert {path.name for path in target.parent.glob("*.gguf")} == expected.keys() - {min(expected)}
    assert len(source.save(target, **options).resumed_files) == len(expected)
    assert read_files(target.parent) == expected


@pytest.mark.parametrize("options", [{}, SPLITS])
def test_in_a_bucket_both_appear_at_the_end_and_resume(source, options, s3, tmp_path, monkeypatch):  # noqa: F811
    source.save(tmp_path / "m.gguf", **options)
    expected = read_files(tmp_path)
    bucket = s3.new_bucket()
    real = Staging.record

    def stopping(staging, receipt):
        real(staging, receipt)
        if len(staging.files) == len(expected):
            raise JobError("stopped")

    with monkeypatch.context() as patch, pytest.raises(JobError, match="stopped"):
        patch.setattr(Staging, "record", stopping)
        source.save(f"{bucket}/m.gguf", **options)
    assert s3.files(bucket).keys().isdisjoint({min(expected), "mmproj-m.gguf"})
    assert len(source.save(f"{bucket}/m.gguf", **options).resumed_files) == len(expected)
    assert s3.files(bucket) == expected
    assert "mmproj-m.gguf" in verify_checksums(f"{bucket}/{min(expected)}").checked
    s3.add(bucket, {"mmproj-n.gguf": b"another's"})
    with pytest.raises(RefusedError, match=r"already holds mmproj-n\.gguf"):
        source.save(f"{bucket}/n.gguf")
    with pytest.raises(RefusedError, match=r"mmproj-n\.gguf lies beside"):
        source.text_only().save(f"{bucket}/n.gguf")


def test_a_large_object_is_copied_in_parts(s3, monkeypatch):  # noqa: F811
    monkeypatch.setattr(s3_client, "_LARGEST_COPY", 5 * 2**20)
    bucket, data = s3.new_bucket(), np.random.default_rng(0).bytes(11 * 2**20)
    s3.add(bucket, {"old": data})
    s3_client.S3Client(bucket).copy("old", "new")
    assert s3.files(bucket)["new"] == data


@pytest.mark.sweep
def test_smolvlm_describes_a_picture(tmp_path):
    picture = np.full((512, 512, 3), 255, np.uint8)
    picture[np.hypot(*(np.indices((512, 512)) - 256)) < 160] = (255, 0, 0)
    (tmp_path / "picture.ppm").write_bytes(b"P6 512 512 255\n" + picture.tobytes())
    # This takes minutes: conda-forge's llama.cpp multiplies either 16-bit type five times slower than float32.
    Checkpoint.open("HuggingFaceTB/SmolVLM-256M-Instruct").quantize("q8_0").save(tmp_path / "m.gguf")
    # One tile, in place of the sixteen to which a picture is enlarged.
    reader = llama_cpp.gguf().GGUFReader(tmp_path / "mmproj-m.gguf", "r+")
    edge = reader.fields["clip.vision.preproc_image_size"].parts[-1]
    assert edge[0] == 2048
    edge[0] = 512
    reader.data.flush()
    files = ["-m", tmp_path / "m.gguf", "--mmproj", tmp_path / "mmproj-m.gguf", "--image", tmp_path / "picture.ppm"]
    question = "Describe this image in detail."
    answer, _ = llama_cpp.run("mtmd-cli", *files, "-p", question, "--temp", 0, "-n", 40, "-t", 1, "--no-warmup")
    print(answer)
    assert "red" in answer.lower() and "circle" in answer.lower()
