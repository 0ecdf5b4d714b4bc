"""Each method's arithmetic, against mergekit itself."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.support import assert_same_bits, computed, llama_tensors, read_tensors, weights, write_checkpoint

FLOAT32_STEP = 2.0**-23


def write_family(folder, dtype):
    """A base, and three models that were tuned from it."""
    tensors, config = llama_tensors(dtype=dtype)
    folders = [write_checkpoint(folder / "base", tensors, config)]
    for number in range(3):
        tuned = {
            name: tensor + weights(*tensor.shape, seed=100 * (number + 1) + seed, dtype=dtype, scale=0.01)
            for seed, (name, tensor) in enumerate(tensors.items())
        }
        folders.append(write_checkpoint(folder / f"tuned-{number}", tuned, config))
    return folders


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("family"), torch.float32)


def by_mergekit(out, method, models, base=None, each=(), **shared):
    """`each` has the parameters of each model."""
    entries = [{"model": str(model)} for model in models]
    for entry, parameters in zip(entries, each, strict=False):
        entry["parameters"] = parameters
    settings = {"merge_method": method, "models": entries, "parameters": shared, "dtype": "float32"}
    config = MergeConfiguration.model_validate(settings | {"base_model": base and str(base)})
    run_merge(config, str(out), MergeOptions(quiet=True, copy_tokenizer=False, write_model_card=False))
    return read_tensors(out)


def assert_within_rounding(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).abs().max() <= 4 * FLOAT32_STEP * tensor.abs().max(), name


@pytest.mark.parametrize(
    ("method", "shares", "densities"),
    [
        ("linear", [0.3, 0.7], None),
        ("linear", [2, -0.5, 1], None),
        ("task_arithmetic", [0.6, -0.4, 1], None),
        ("task_arithmetic", [0.5], None),
        ("ties", [1, 1], None),
        ("ties", [0.5, 0.3, 0.9], [0.2, 0.5, 0.73]),
        ("ties", [1, -0.5], [0.001, 0.5]),
        ("dare_linear", [0.5, 0.7], None),
        ("dare_ties", [0.5, 0.7, 0.2], None),
    ],
)
def test_weighted_methods_equal_mergekit(family, tmp_path, method, shares, densities):
    base, *models = family[: len(shares) + 1]
    base = None if method == "linear" else base
    each = [{"weight": share} for share in shares]
    for parameters, density in zip(each, densities or (), strict=False):
        parameters["density"] = density
    merged = Checkpoint.open(models[0]).merge(*models[1:], method=method, weights=shares, base=base, density=densities)
    merged.save(tmp_path / "ours")
    assert_within_rounding(
        read_tensors(tmp_path / "ours"), by_mergekit(tmp_path / "theirs", method, models, base, each)
    )


@pytest.mark.parametrize("t", [0, 0.3, 1.2])
def test_slerp_equals_mergekit(family, tmp_path, t):
    # The matrices are at an angle, and the norms so nearly parallel that they are interpolated along a line.
    first, second = family[1:3]
    merged = Checkpoint.open(first).merge(second, method="slerp", t=t)
    assert_within_rounding(computed(merged), by_mergekit(tmp_path / "theirs", "slerp", [first, second], first, t=t))


def test_settings_by_pattern_equal_mergekits_filters(family, tmp_path):
    base, *models = family[:3]

    def filtered(mlp, attention, others):
        return [{"filter": "mlp", "value": mlp}, {"filter": "self_attn", "value": attention}, {"value": others}]

    each = [
        {"weight": filtered(1, 0.2, 0.5), "density": filtered(0.3, 0.6, 0.6)},
        {"weight": filtered(0, 0.8, 0.25), "density": filtered(0.3, 0.6, 0.6)},
    ]
    shares = {"*": [0.5, 0.25], "mlp": [1, 0], "self_attn": [0.2, 0.8]}
    merged = Checkpoint.open(models[0]).merge(
        models[1], method="ties", base=base, weights=shares, density={"mlp": 0.3, "*": 0.6}
    )
    assert_within_rounding(computed(merged), by_mergekit(tmp_path / "theirs", "ties", models, base, each))


@pytest.mark.parametrize("method", ["linear", "ties"])
def test_bfloat16_is_merged_in_float32_and_rounded_once(tmp_path, monkeypatch, method):
    base, *models = write_family(tmp_path, torch.bfloat16)
    # Many such deltas are equal, and mergekit leaves their order to torch's sort.
    argsort = torch.argsort
    monkeypatch.setattr(torch, "argsort", lambda values, descending: argsort(values, descending=True, stable=True))
    options = {"base": base, "density": 0.4} if method == "ties" else {}
    each = [{"weight": share, "density": 0.4} if options else {"weight": share} for share in (0.5, 0.25, 0.25)]
    expected = by_mergekit(tmp_path / "theirs", method, models, options.get("base"), each)
    merged = Checkpoint.open(models[0]).merge(
        *models[1:], method=method, weights=[0.5, 0.25, 0.25], **options, rounding="nearest"
    )
    assert_same_bits(computed(merged), {name: tensor.bfloat16() for name, tensor in expected.items()})


def alone(delta, method, name="w", **options):
    """What a method makes of one delta from a base of zeros."""
    base = Checkpoint.from_tensors({name: torch.zeros_like(delta)})
    return Checkpoint.from_tensors({name: delta}).merge(method=method, base=base, **options)[name]


@settings(max_examples=40)
@given(
    shape=st.sampled_from([(), (1,), (7,), (64, 65), (3, 5, 200), (128, 128), (129, 128), (600, 1000)]),
    levels=st.sampled_from([1, 3, 50, 10**6]),
    density=st.floats(1e-6, 1),
    seed=st.integers(0, 99),
)
def test_ties_keeps_exactly_the_largest_and_of_equals_the_first(shape, levels, density, seed):
    delta = torch.randint(-levels, levels + 1, shape, generator=torch.Generator().manual_seed(seed)) / 7
    count = max(1, int(density * delta.numel()))
    kept = delta.reshape(-1).abs().argsort(descending=True, stable=True)[:count]
    expected = torch.zeros(delta.numel())
    expected[kept] = delta.reshape(-1)[kept]
    assert torch.equal(alone(delta, "ties", density=density).torch(), expected.reshape(shape))


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties"])
def test_dare_equals_mergekit_given_the_same_mask(family, tmp_path, monkeypatch, method):
    """mergekit draws its masks in the order of its own tasks, so each is found again by the delta that it is for."""
    from mergekit import sparsify

    base, *models = family[:3]
    origin = read_tensors(base)
    masks = {}
    for number, model in enumerate(models):
        ones = Checkpoint.from_tensors({name: torch.ones_like(tensor) for name, tensor in origin.items()})
        zeros = Checkpoint.from_tensors({name: torch.zeros_like(tensor) for name, tensor in origin.items()})
        drawn = ones.merge(ones, method="dare_linear", base=zeros, weights=[1 - number, number], density=0.3, seed=5)
        for name, tensor in read_tensors(model).items():
            masks[(tensor - origin[name]).numpy().tobytes()] = drawn[name].torch() != 0

    def with_our_mask(tensor, density, rescale_norm):
        return sparsify.rescaled_masked_tensor(tensor, masks[tensor.numpy().tobytes()], rescale_norm)

    monkeypatch.setattr(sparsify, "bernoulli", with_our_mask)
    each = [{"weight": share, "density": 0.3} for share in (0.6, 0.9)]
    merged = Checkpoint.open(models[0]).merge(
        models[1], method=method, base=base, weights=[0.6, 0.9], density=0.3, seed=5
    )
    assert_within_rounding(computed(merged), by_mergekit(tmp_path / "theirs", method, models, base, each))


@pytest.mark.parametrize("density", [0.05, 0.5, 0.9])
def test_dare_keeps_the_stated_share_and_is_unbiased(density):
    delta = weights(64, 128, dtype=torch.float32) + 0.01
    seeds = 100
    draws = torch.stack([alone(delta, "dare_linear", density=density, seed=seed).torch() for seed in range(seeds)])
    kept = (draws != 0).double()
    spread = (density * (1 - density)) ** 0.5
    assert abs(kept.mean() - density) < 4 * spread / kept.numel() ** 0.5
    # Each element's mean is off by what chance explains, and no more, nor to one side.
    scores = (draws.double().mean(0) / delta - 1) / (spread / density / seeds**0.5)
    assert abs(scores.mean()) < 4 / scores.numel() ** 0.5
    assert 0.95 < scores.std() < 1.05
    # Neighbours are drawn independently, along rows and down columns.
    centred = (kept - density) / spread
    for axis in (0, 1, 2):
        assert abs((centred * centred.roll(1, axis)).mean()) < 4 / kept.numel() ** 0.5


def test_dares_mask_depends_only_on_the_seed_the_name_and_the_position():
    def mask(delta, **options):
        return alone(delta, "dare_linear", density=0.5, **options).torch() != 0

    ones = torch.ones(300, 2000)
    usual = mask(ones)
    assert torch.equal(mask(ones + torch.rand_like(ones)), usual)
    assert 0.49 < (mask(ones, seed=1) == usual).float().mean() < 0.51
    assert 0.49 < (mask(ones, name="other") == usual).float().mean() < 0.51


@pytest.mark.parametrize("method", ["ties", "dare_ties"])
def test_a_slice_is_what_the_whole_has_there(method):
    merged = alone(weights(4, 300, 500).float(), method, density=0.4)
    whole = merged.torch()
    for index in [(2,), (slice(None), slice(100, 200), slice(7, 90)), (3, 299, 499)]:
        assert torch.equal(merged[index].torch(), whole[index])


def test_slerp_of_zeros_and_of_opposites_is_a_line():
    first = {"zero": torch.zeros(9), "opposite": torch.arange(9.0), "one_zero": torch.zeros(9)}
    second = {"zero": torch.zeros(9), "opposite": -torch.arange(9.0), "one_zero": torch.ones(9)}
    merged = computed(Checkpoint.from_tensors(first).merge(Checkpoint.from_tensors(second), method="slerp", t=0.25))
    assert not merged["zero"].any()
    assert torch.equal(merged["opposite"], torch.arange(9.0) / 2)
    assert torch.allclose(merged["one_zero"], torch.tensor(torch.pi / 8).sin())  # As in mergekit: a right angle.


@pytest.mark.parametrize("method", ["linear", "slerp", "ties", "dare_ties", "della", "model_stock"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_refused(method, bad):
    good = Checkpoint.from_tensors({"w": torch.ones(50)})
    options = {"base": good, "density": 0.5} if "ties" in method or method == "della" else {}
    options |= {"base": good} if method == "model_stock" else {}
    merged = good.merge(Checkpoint.from_tensors({"w": torch.full((50,), bad)}), method=method, **options)
    with pytest.raises(RefusedError, match="Merging w gives NaN or infinity"):
        merged["w"].torch()


def test_integers_that_differ_are_refused_and_if_allowed_the_first_are_kept(tmp_path):
    def model(last):
        return Checkpoint.from_tensors({"same": torch.arange(4), "ids": torch.tensor([1, last]), "none": torch.ones(0)})

    with pytest.raises(RefusedError, match=r"ids differs between the models.*--allow unmergeable"):
        model(2).merge(model(3)).save(tmp_path / "out")
    with pytest.warns(LazyCkptWarning, match="ids differs between the models"):
        report = model(2).merge(model(3)).save(tmp_path / "out", allow="unmergeable")
    assert len(report.warnings) == 1
    assert_same_bits(read_tensors(tmp_path / "out"), computed(model(2)))
