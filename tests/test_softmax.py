from tests.support import cases


@cases("softmax")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran_both_passes("softmax")
