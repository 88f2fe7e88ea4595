from tests.support import cases


@cases("rotary")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran("rotary")
