"""Puts some cases of a test off to a longer run."""

import pytest


def _marked(mark, cases):
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=mark) for case in cases
    ]


def slowly(*cases):
    return _marked(pytest.mark.slow, cases)


def thoroughly(*cases):
    return _marked(pytest.mark.thorough, cases)
