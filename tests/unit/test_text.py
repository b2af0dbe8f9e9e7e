import pytest
from conftest import DATA
from hypothesis import given
from hypothesis import strategies as st

from ampdoctor.text import text_of

SAMPLES = [*sorted((DATA / "summaries").iterdir()), DATA / "collect_env.txt", DATA / "recipe.v1.toml"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_any_usual_encoding_gives_the_same_text(encoding):
    for text in (sample.read_text() + "3 µs in “próject”\n" for sample in SAMPLES):
        assert text_of(text.replace("\n", "\r\n").encode(encoding)) == text


@given(
    st.sampled_from(['{"format":1,"command":"run","verdict":"', "format = 1\n", "-" * 40, "Name  Self CPU %"]),
    st.text(),
)
def test_valid_utf8_is_never_taken_for_another_encoding(start, rest):
    text = start.ljust(32) + rest.replace("\r", "")
    assert text_of(text.encode()) == text
