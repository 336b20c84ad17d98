import json

from hypothesis import given
from hypothesis import strategies as st

from gateway.protocol.measure import holds_more_than, nests_deeper_than, punctuation

TEXT = st.text('\\"[]{},a\n', max_size=8)
VALUES = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12)


@given(VALUES, st.integers(1, 9), st.integers(1, 6))
def test_a_document_and_its_punctuation_measure_the_same_wherever_the_steps_fall(value, step, limit):
    document = json.dumps(value).encode()
    outline = b"".join(punctuation(document, step))
    assert outline == b"".join(punctuation(document, len(document)))
    for exceeds in (holds_more_than, nests_deeper_than):
        assert exceeds(outline, limit) == exceeds(document, limit)
