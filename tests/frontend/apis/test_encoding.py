import json

from hypothesis import given
from hypothesis import strategies as st

from camshaft.frontend.apis.bodies import encode, encode_in_slices

VALUES = st.recursive(
    st.none()
    | st.integers(-9, 9)
    | st.text('a\u2028é"')
    | st.integers(250, 520).map(lambda n: [*range(n)]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["index", "\x85"]), inner),
    max_leaves=8,
)


@given(VALUES)
def test_slices_make_the_same_single_line(value):
    data = encode_in_slices(value)
    assert data == encode(value) and json.loads(data) == value
    assert len(data.decode().splitlines()) == 1
