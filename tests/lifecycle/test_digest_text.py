"""Stored digests are of the text that `json.dumps` gives, so the faster encoder must give the same."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from toolfleet_contracts.text import sorted_encoder

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None)
@given(VALUES)
def test_it_writes_what_json_dumps_does(value):
    assert sorted_encoder(allow_nan=True)(value) == json.dumps(value, sort_keys=True, separators=(",", ":"))
