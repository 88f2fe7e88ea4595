import math
import random

import pytest
import torch

import fastlm
from fastlm.ops import dispatch
from fastlm.validation.attention import check_cached
from tests.support import assert_values, cases, on_cpu, on_gpu, only, seeds


@cases("paged_attention")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran("attention") or _appended(target)


def _appended(target):
    return (
        target.ran("cache_append", "attention")
        if target.backend == "triton"
        else target.ran("append_and_attend")
    )


@seeds(18, on_triton=2)
def test_random_shapes(target, seed):
    draw = random.Random(seed)
    kv_heads = draw.randint(1, 2)
    check_cached(
        target.random_trial(seed),
        (kv_heads * draw.randint(1, 6), kv_heads),
        draw.choice([1, draw.randint(2, 16)]),
        [int(2 ** draw.uniform(0, 10)) for _ in range(draw.randint(1, 3))],
        draw.choice([32, 64, 128]),
        draw.choice([None, draw.randint(1, 70)]),
        append=True,
        window=draw.choice([None, (draw.randint(0, 200), 0)]),
        softcap=draw.choice([None, 4.0]),
        **{name: draw.random() < 0.5 for name in ("rotate", "alibi", "sinks")},
    )
    assert _appended(target)


@on_gpu
@pytest.mark.parametrize(
    "lengths", [[32768], [8192, 1, 4097], list(range(1, 900, 14))], ids=["one", "uneven", "many"]
)
@pytest.mark.parametrize("size", [64, 128])
def test_long_caches(target, lengths, size):
    check_cached(target.trial(torch.bfloat16), (32, 8), 1, lengths, size, 16, append=True, rotate=True)
    assert _appended(target)


@only("reference", "cpu", "triton")
def test_the_lse_beside_an_append(target):
    check_cached(target.trial(), (2, 1), 2, [9, 1], 32, 4, append=True, rotate=True, lse=True)
    assert target.ran("cache_append", "attention")


def _call(device="cpu", **changes):
    """Two sequences of 3 and 6 keys, on pages of 4."""
    ones = torch.ones(2, 1, 1, 32, device=device)
    good = {
        "q": ones,
        "k_cache": torch.ones(4, 1, 4, 32, device=device),
        "v_cache": torch.ones(4, 1, 4, 32, device=device),
        "page_table": [[0, -1], [2, 3]],
        "lengths": [3, 6],
        "k": ones,
        "v": ones,
    }
    arguments = good | changes
    for name in ("page_table", "lengths"):
        if isinstance(arguments[name], list):
            arguments[name] = torch.tensor(arguments[name], device=device)
    return fastlm.paged_attention(**arguments)


OUT_OF_RANGE = pytest.mark.parametrize(
    "changes",
    [
        {"lengths": [3, 9]},
        {"lengths": [3, -1]},
        {"lengths": [3, 2**32 + 1]},
        {"page_table": [[0, 1], [2, 4]]},
        {"page_table": [[0, 1], [-1, 3]]},
    ],
    ids=str,
)


@on_cpu
@OUT_OF_RANGE
def test_out_of_range_raises_on_the_cpu(target, changes):
    with pytest.raises(ValueError, match=r"length|page"):
        _call(**changes)


@only("reference", "triton", "cuda")
@OUT_OF_RANGE
def test_out_of_range_gives_nan_where_values_are_not_read(target, monkeypatch, changes):
    monkeypatch.setattr(dispatch, "can_read", lambda tensor: False)
    assert_values(_call(target.device, **changes).flatten(1), [[1], [math.nan]], 1e-6)


@on_cpu
def test_a_position_beyond_the_rotary_table_raises(target):
    with pytest.raises(ValueError, match="cos"):
        _call(cos=torch.ones(5, 16), sin=torch.zeros(5, 16))


def test_a_cache_with_odd_strides_is_still_written_in_place(target):
    v_cache = torch.zeros(4, 1, 32, 4, device=target.device).mT
    assert_values(_call(target.device, v_cache=v_cache).flatten(1), [[1 / 3], [1 / 6]], 1e-6)
    assert v_cache[:, 0, :, 0].nonzero().tolist() == [[0, 2], [3, 1]]


def test_a_batch_of_padding_stores_nothing(target):
    v_cache = torch.zeros(4, 1, 4, 32, device=target.device)
    assert_values(_call(target.device, v_cache=v_cache, lengths=[0, 0]), 0)
    assert_values(v_cache, 0)


def test_backward_raises_rather_than_lose_a_gradient():
    out = _call(q=torch.ones(2, 1, 1, 32, requires_grad=True))
    with pytest.raises(RuntimeError, match="paged_attention has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lengths": [3]}, ValueError, r"lengths has shape \[1\]; expected \[2\]"),
        ({"lengths": [3.0, 6.0]}, TypeError, "lengths has dtype torch.float32"),
        ({"page_table": [0, 1]}, ValueError, "page_table has shape"),
        ({"page_table": None}, ValueError, "when page_table is None"),
        ({"v_cache": torch.ones(4, 1, 4, 32).half()}, TypeError, "v_cache has dtype"),
        ({"v": None}, ValueError, "k or v is None"),
        ({"k": torch.ones(2, 1, 2, 32)}, ValueError, "k has shape"),
        ({"cos": torch.ones(8, 16)}, ValueError, "one of cos and sin is None"),
        ({"cos": torch.ones(8, 32), "sin": torch.ones(8, 32)}, ValueError, r"\[positions, D / 2\]"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        _call(**changes)
