import pytest

from lazyckpt import RefusedError
from tests.formats.integer_cases import DTYPES, opened
from tests.support import weights


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("format", "options"),
    [("nf4", {}), ("nf4", {"double_quant": True}), ("nf4-nemo", {}), ("int4", {}), ("int8", {"asymmetric": True})],
    ids=str,
)
def test_one_bad_value_is_refused_by_name_and_nothing_is_left(tmp_path, format, options, dtype):
    for bad in (float("nan"), -float("nan"), float("inf"), -float("inf")):
        weight = weights(200, 128, dtype=dtype)
        weight[199, 77] = bad
        source = opened(tmp_path / "in", {"a.weight": weights(8, 128, dtype=dtype), "b.weight": weight})
        with pytest.raises(RefusedError, match=r"b\.weight holds NaN or infinity"):
            source.fake_quantize(format, **options).save(tmp_path / "out")
        assert [path.name for path in tmp_path.iterdir()] == ["in"]
