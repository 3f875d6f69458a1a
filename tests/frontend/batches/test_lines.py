import io
import json

from hypothesis import given
from hypothesis import strategies as st

from camshaft import InvalidRequestError
from camshaft.frontend.batches.lines import read_lines, unpack_request

ENTRY = {"custom_id": "a", "url": "/v1/completions", "body": {}, "method": "POST"}
VALUES = st.none() | st.integers(-9, 9) | st.text(max_size=4) | st.lists(st.booleans(), max_size=2)


def lines_of(data):
    return list(read_lines(io.BufferedReader(io.BytesIO(data))))


@given(
    texts=st.lists(st.text(), min_size=1, max_size=5),
    line_end=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
)
def test_any_text_survives_however_the_file_is_saved(texts, line_end, encoding):
    entries = [{"text": text} for text in texts]
    saved = line_end.join(json.dumps(entry, ensure_ascii=False) for entry in entries)
    assert [line.decode() for line in lines_of(saved.encode(encoding))] == entries


@given(
    st.binary()
    | st.dictionaries(st.sampled_from(list(ENTRY)), VALUES).map(
        lambda changes: json.dumps(ENTRY | changes).encode()
    )
)
def test_any_line_is_read_or_refused_and_its_neighbours_are_unharmed(junk):
    good = json.dumps(ENTRY).encode()
    first, *middle, last = lines_of(b"\n".join([good, junk, good]))
    assert first.decode() == last.decode() == ENTRY
    for line in middle:
        try:
            route, body = unpack_request(line.decode())
        except InvalidRequestError as refusal:
            assert str(refusal).encode()
        else:
            assert isinstance(route, str) and isinstance(body, dict)
