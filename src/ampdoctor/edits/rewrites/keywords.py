"""Edits that give a call one more keyword."""

import ast
import os

from ampdoctor.edits.draft import Draft, Drafts, callee, is_literal, keyword
from ampdoctor.notebooks import line_text
from ampdoctor.record.results import Rewrite
from ampdoctor.record.setting import SourceEdit

_WIDENS = "autocast_adapter_dtype"


def copy_without_blocking(rewrite: Rewrite) -> SourceEdit:
    """Its sites must only upload: a download that does not block hands over values that are not there yet."""
    drafts = Drafts()
    for file, line in rewrite.sites:
        draft = drafts[file]
        for call in () if _keeps_pinned_buffers(draft) else draft.calls("to", "cuda", line=line):
            if keyword(call, "non_blocking") is None and "cpu" not in ast.unparse(call).rpartition("(")[2]:
                draft.set_keyword(call, "non_blocking", "True")
    return SourceEdit("non_blocking=True", drafts.hunks("the copy is no plain .to() or .cuda()"), "same")


def _keeps_pinned_buffers(draft: Draft) -> bool:
    """The script could write to one while it is still being copied."""
    own = [call for call in draft.calls() if "Loader" not in (callee(call) or "")]
    return any(callee(call) == "pin_memory" or keyword(call, "pin_memory") for call in own)


def keep_adapters_in_half(rewrite: Rewrite) -> SourceEdit:
    """Its sites name only files."""
    drafts, by_hand = Drafts(), None
    for file, _ in rewrite.sites:
        draft = drafts[file]
        loads = [call for call in draft.calls("from_pretrained") if "Peft" in ast.unparse(call.func)]
        for call in draft.calls("get_peft_model") + loads:
            if (given := keyword(call, _WIDENS)) and not is_literal(given):
                place = line_text(os.path.basename(file), given.lineno)
                by_hand = f"Have `{draft.text(given)}` be False, which {place} passes as {_WIDENS}."
            draft.set_keyword(call, _WIDENS, "False")
    return SourceEdit(f"{_WIDENS}=False", drafts.hunks("a library adds the adapters"), "precision", by_hand)
