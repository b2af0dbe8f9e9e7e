"""Merges an optimizer's groups that have the same settings, so that one kernel updates many tensors."""

from ampdoctor.edits.draft import Drafts, keyword
from ampdoctor.record.results import Rewrite
from ampdoctor.record.setting import SourceEdit

_MERGE = '''
def merged_groups(groups):
    """One group for each distinct set of settings. Optimizer state that was saved with the old groups does not load."""
    merged = {{}}
    for group in groups:
        settings = {{name: value for name, value in group.items() if name != "params"}}
        weights = [group["params"]] if {is_tensor}(group["params"]) else group["params"]
        merged.setdefault(repr(sorted(settings.items())), {{**settings, "params": []}})["params"].extend(weights)
    return list(merged.values())
'''


def merge(rewrite: Rewrite) -> SourceEdit:
    drafts = Drafts()
    for file, line in rewrite.sites:
        draft = drafts[file]
        for call in draft.calls(*rewrite.callees, line=line):
            if groups := keyword(call, "params") or next(iter(call.args), None):
                draft.define(_MERGE.format(is_tensor=draft.torch("is_tensor")))
                draft.replace(groups, f"merged_groups({draft.text(groups)})")
    return SourceEdit("optimizer groups merged", drafts.hunks("a library makes the optimizer"))
