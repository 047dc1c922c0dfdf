import pytest

from toolfleet_producers.traceparent import TraceParent

TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.mark.parametrize(
    "header",
    [
        f"00-{'0' * 32}-{SPAN}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"ff-{TRACE}-{SPAN}-01",
        f"00-{TRACE.upper()}-{SPAN}-01",
        f"00-{TRACE}-{SPAN}-01-more",
        f"00-{TRACE}-{SPAN}-01\n",
        f"00-{TRACE}-{SPAN}",
    ],
)
def test_a_malformed_traceparent_is_none(header):
    assert TraceParent.parse({"traceparent": header}) is None


@pytest.mark.parametrize(
    ("state", "kept"),
    [
        ("a=1, b@c=x y,,", "a=1,b@c=x y"),
        ("a=1,a=2", ""),
        ("a=1,B=2", ""),
        ("a=é", ""),
        ("a=1=2", ""),
        ("a=1," * 200, ""),
    ],
    ids=range(6),
)
def test_a_later_version_is_read_and_only_a_valid_tracestate_is_kept(state, kept):
    parent = TraceParent.parse({"traceparent": f"01-{TRACE}-{SPAN}-01-more", "tracestate": state})
    assert parent == (TRACE, SPAN, 1, kept)
