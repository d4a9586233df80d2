import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner_agent.jobs.masking import Masker

SECRET = 'p@ss/w0rd&"it\'s"<long>'


def masker_of(*secrets):
    masker = Masker()
    for secret in secrets:
        masker.add(secret)
    return masker


@pytest.mark.parametrize(
    "spelling", [SECRET, json.dumps(SECRET)[1:-1], quote(SECRET, safe=""), SECRET.replace("'", "'\\''")]
)
def test_common_spellings_are_masked(spelling):
    assert masker_of(SECRET).mask_text(f"a {spelling} b") == "a *** b"


@pytest.mark.parametrize("user", ["", "u", "us", "user:"])
def test_base64_is_masked_at_every_alignment(user):
    masked = masker_of(SECRET).mask(base64.b64encode(f"{user}{SECRET}\n".encode()))
    assert len(masked.replace(b"***", b"")) <= len(user) * 4 // 3 + 6


def test_each_line_of_a_key_file_is_masked_but_not_its_braces():
    masker = masker_of('{\r\n  "key": "abc123"\r\n}\r\n')
    assert masker.mask_text('{ } "key": "abc123"') == "{ } ***"


def test_an_empty_secret_masks_nothing():
    assert masker_of("", " \n").mask(b"a b\n") == b"a b\n"


def uncovered(text, secrets):
    starts = range(len(text))
    covered = {
        start + i for s in secrets for start in starts if text.startswith(s, start) for i in range(len(s))
    }
    return "".join(text[i] for i in starts if i not in covered)


secrets = st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3)


@settings(max_examples=500)
@given(secrets, st.lists(st.text("abc", max_size=12), max_size=6))
def test_exactly_the_secrets_go_however_they_overlap_and_wherever_a_long_line_is_cut(secrets, writes):
    masker = masker_of(*secrets)
    shown = held = b""
    for write in writes:
        ready, held = masker.split(held + write.encode())
        shown += masker.mask(ready)
    shown += masker.mask(held)
    assert shown.decode().replace("*", "") == uncovered("".join(writes), secrets)
