"""The fuzz targets still run. The fuzzing itself is not part of the suite."""

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_on_its_first_seeds(name):
    target = TARGETS[name]
    seeds = target.encoded_seeds()[: 2 if name == "long_responses" else 12]
    assert all(map(target.run, seeds))
