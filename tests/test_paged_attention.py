from tests.support import cases


@cases("paged_attention")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.calls or target.backend == "reference"
