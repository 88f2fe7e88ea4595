from tests.support import cases


@cases("cross_entropy")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran_both_passes("cross_entropy")
