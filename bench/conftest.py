import pytest

from fastlm.bench import cases
from fastlm.bench.options import add_options, setting_from


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("fastlm benchmark").addoption, "full")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """One benchmark for each contender of each case. Cases go by title, so that none outlives its test."""
    try:
        setting = setting_from(metafunc.config.option)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from error
    pairs = [(title, name) for title, case in cases.table(setting).items() for name in case.contenders]
    ids = [f"{title} {name}".replace(" ", "-") for title, name in pairs]
    metafunc.parametrize(("setting", "title", "name"), [(setting, *pair) for pair in pairs], ids=ids)
