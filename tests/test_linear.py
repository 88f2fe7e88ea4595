from tests.support import cases


@cases("linear")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran("linear") if target.backend == "cuda" else target.ran("pack_weight", "packed_linear")
