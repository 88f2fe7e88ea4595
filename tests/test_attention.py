from tests.support import cases


@cases("attention")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran("attention") or target.ran_both_passes("attention")
