import pytest

from runner_agent.gpu.visibility import narrow

A, B, C = "GPU-aa1", "GPU-aa2", "GPU-bb3"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, [A, B, C]),
        ("", []),
        ("2, 0", [C, A]),
        ("0,7,1", [A]),
        ("-1,0", []),
        ("GPU-b,GPU-aa2", [C, B]),
        ("GPU-aa", []),
        ("1,1,2", [B]),
    ],
)
def test_it_is_read_up_to_the_first_invalid_entry(value, expected):
    assert narrow([A, B, C], value) == expected
