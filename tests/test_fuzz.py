import pytest

from tests.fuzz import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_takes_or_cleanly_refuses_its_input_when_cut_short(name):
    """The targets assert their own invariants, and let only their parser's documented error pass."""
    run, seeds = TARGETS[name]
    for seed in seeds:
        for end in range(len(seed), -1, -max(1, len(seed) // 20)):
            run(seed[:end])
