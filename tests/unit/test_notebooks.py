import json

import pytest

from ampdoctor.errors import BadInput
from ampdoctor.notebooks import line_text, script_of


def notebook(path, *cells):
    code = [{"cell_type": "code", "source": cell.splitlines(True), "outputs": []} for cell in cells]
    path.write_text(json.dumps({"cells": [{"cell_type": "markdown", "source": "# A title"}, *code]}), "utf-8-sig")
    return str(path)


def test_magics_are_left_out_or_translated_and_python_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("SEEN", "")
    file = notebook(
        tmp_path / "a.ipynb",
        "!pip install nothing\n%matplotlib inline\nfiles = !ls\nlen?\n%env SEEN=yes",
        "%%time\nrest = (7\n% 4)\ntext = '''\n!kept'''\nif rest:\n    !echo\n%time rest += 1",
        "%%bash\nexit 1",
        "",
        "import os, sys\nline = sys._getframe().f_lineno\nseen = os.environ['SEEN']",
    )
    exec(script_of(file), names := {})
    assert (names["rest"], names["text"], names["seen"]) == (4, "\n!kept", "yes")
    assert line_text("a.ipynb", names["line"]) == "a.ipynb, code cell 5, line 2"


def test_a_file_that_is_no_notebook_is_refused(tmp_path):
    (tmp_path / "a.ipynb").write_text("<html>")
    with pytest.raises(BadInput, match="Save it again"):
        script_of(str(tmp_path / "a.ipynb"))
