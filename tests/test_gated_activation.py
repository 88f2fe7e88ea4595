from tests.support import cases


@cases("gated_activation")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran_both_passes("gated_activation")
