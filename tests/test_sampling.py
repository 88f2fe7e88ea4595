from tests.support import cases


@cases("sampling")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran("sample", "sampling_probs")
