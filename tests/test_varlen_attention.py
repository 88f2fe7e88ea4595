from tests.support import cases


@cases("varlen_attention")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran_both_passes("attention")
