import subprocess

import pytest

from ampdoctor.edits.hunks import Conflict, can_combine, edited_files, folder_of_diff, hunks_between, unified_diff
from ampdoctor.record.setting import SourceEdit

TEXT = "# coding: {}\r\nname = 'é'\r\na = 1\r\nb = 2\x0c\r\nc = 3"


def edit(path, old, new):
    return SourceEdit("", hunks_between(str(path), path.read_bytes(), path.read_bytes().replace(old, new)))


@pytest.mark.parametrize(("declared", "encoding"), [("utf-8", "utf-8-sig"), ("latin-1", "latin-1")])
def test_two_edits_combine_into_a_diff_that_applies(tmp_path, monkeypatch, declared, encoding):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "my train.py").write_bytes(TEXT.format(declared).encode(encoding))
    edits = [edit(path, b"a = 1", b"a = 1\r\naa = 1"), edit(path, b"c = 3", b"c = 4")]
    wanted = path.read_bytes().replace(b"a = 1", b"a = 1\r\naa = 1").replace(b"c = 3", b"c = 4")
    assert edited_files(edits) == {str(path): wanted}
    subprocess.run(["git", "apply"], input=unified_diff(edits), check=True, capture_output=True)
    assert path.read_bytes() == wanted


def test_edits_of_one_line_or_of_a_changed_file_are_refused(tmp_path):
    (path := tmp_path / "train.py").write_text("a = 1\n")
    first, second = edit(path, b"1", b"2"), edit(path, b"1", b"3")
    assert (can_combine([first, first]), can_combine([first, second])) == (True, False)
    path.write_text("a = 5\n")
    with pytest.raises(Conflict, match="changed meanwhile"):
        edited_files([first])


def test_a_diff_for_a_script_in_another_folder_applies_there(tmp_path, monkeypatch):
    for name in ("runs", "code"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "runs")
    (path := tmp_path / "code/train.py").write_text("a = 1\n")
    edits = [edit(path, b"1", b"2")]
    subprocess.run(["git", "apply"], input=unified_diff(edits), cwd=folder_of_diff(edits), check=True)
    assert path.read_text() == "a = 2\n"
