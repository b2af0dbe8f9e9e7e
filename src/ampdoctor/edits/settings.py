"""Turns the ingredients of a recipe into edits of the user's source, where they are plain ones."""

import ast
from itertools import chain
from typing import Any

import libcst as cst
from libcst import matchers
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, PositionProvider

from ampdoctor.changes import options_of
from ampdoctor.edits import top_level
from ampdoctor.edits.draft import is_literal
from ampdoctor.edits.step_call import can_redirect
from ampdoctor.frameworks import words_for
from ampdoctor.frameworks.options import choosing
from ampdoctor.frameworks.torch import DTYPES
from ampdoctor.record.profile import HALF
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Change, RemedyUse
from ampdoctor.remedies import catalog
from ampdoctor.remedies.spec import AroundCall, BeforeLoop, CallInstead, Define, Edit, SetKeywords, Workload

_EQUALS = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_PARAMETERS = {
    "autocast": ["device_type", "dtype", "enabled"],
    "DataLoader": ["dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers"],
}


class Editor(cst.CSTTransformer):
    """Collects edits with `add`, and makes them in one pass, while the recorded line numbers still hold."""

    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, source: bytes, script: Script, workload: Workload, device: str) -> None:
        super().__init__()
        self._wrapper = MetadataWrapper(cst.parse_module(source))
        self._script, self._workload, self._device = script, workload, device
        self._line = script.site[1] if script.site else 0
        self._calls = [
            call for call in matchers.findall(self._wrapper.module, matchers.Call()) if isinstance(call, cst.Call)
        ]
        self._keywords: dict[cst.Call, dict[str, str]] = {}
        self._first: list[str] = []
        self._before_loop: list[tuple[str | None, str]] = []  # each with its remedy
        self._redirected: dict[cst.Call, str] = {}
        self._around_loop: list[str] = []
        self._around_call: list[str] = []
        self._definitions: dict[str, str] = {}  # by name
        self._autocast: str | None = None
        self._made: set[str] = set()  # remedies
        self._depth = 0

    def add(self, change: Change) -> bool:
        """False when the change is no plain edit of this source."""
        if change.env.keys() & self._script.sets_variables.keys():
            return False  # its own line comes later, and would undo ours
        for name, value in change.env.items():
            self._first.append(
                f"os.environ.pop({name!r}, None)" if value is None else f"os.environ[{name!r}] = {value!r}"
            )
        if change.edits or change.args:
            return False
        if change.precision:
            return self._set_precision(change.precision)
        return all(map(self._add_remedy, change.remedies))

    def edited(self) -> bytes:
        original, edited = self._wrapper.module, self._wrapper.visit(self)
        step = next((at for at, each in enumerate(original.body) if self._holds_step(each)), 0)
        defined = top_level.with_definitions(edited, step, list(self._definitions.values()))
        return top_level.beginning_with(top_level.with_torch_imported(original, defined), self._first).bytes

    def _set(self, callee: str, line: int | None = None, /, **keywords: str) -> bool:
        calls = [call for call in self._calls_on(line) if _callee(call) == callee]
        calls = [call for call in calls if not (callee == "autocast" and _is_turned_off(call))]
        if any(_is_an_option(call, keyword) for call in calls for keyword in keywords):
            return False
        for call in calls:
            self._keywords.setdefault(call, {}).update(keywords)
        return bool(calls)

    def _set_precision(self, precision: str) -> bool:
        script = self._script
        is_given = any(choosing(origin, precision) for origin in script.origins.get("precision", ()))
        if script.casts_weights or precision == "ieee" or is_given:
            return False
        if precision == "tf32":
            self._before_loop.append((None, 'torch.set_float32_matmul_precision("high")'))
        if call := words_for("torch", script).precision_keywords(precision):
            return self._add_edit(call)
        if precision == "fp16" and script.trains and not script.scaler:
            return False  # adding a GradScaler rewrites the loop
        # A GradScaler stays: it also skips the update after a bad batch.
        if precision not in HALF:
            return not script.autocast or self._set("autocast", enabled="False")
        if not self._set("autocast", dtype=DTYPES[precision]) and script.autocast:
            return False
        if not all(around or inside for phase in script.phases for _, around, inside in phase.models):
            self._autocast = f'torch.autocast("{self._device}", {DTYPES[precision]})'
        return True

    def _add_remedy(self, remedy: RemedyUse) -> bool:
        if remedy.name in self._script.edit_obstacles:
            return False
        spec = catalog()[remedy.name]
        if spec.in_others_edit:
            return spec.needs in self._made
        if remedy.name in self._covered():
            self._made.add(remedy.name)
            return True
        edits = spec.edit(options_of(remedy), self._workload)
        if is_made := bool(edits) and all(self._add_edit(edit, remedy.name) for edit in edits):
            self._made.add(remedy.name)
        return is_made

    def _covered(self) -> set[str | None]:
        return {catalog()[name].covers_edit_of for name in self._made} - {None}

    def _add_edit(self, edit: Edit, remedy: str | None = None) -> bool:
        if isinstance(edit, SetKeywords):
            return self._set(edit.callee, edit.line, **edit.keywords)
        if isinstance(edit, CallInstead):
            return self._redirect(edit, remedy)
        if isinstance(edit, (Define, AroundCall)):
            return self._define(edit)
        if isinstance(edit, BeforeLoop):
            self._before_loop.append((remedy, edit.statement))
        else:
            self._around_loop.append(edit.context)
        return True

    def _define(self, edit: Define | AroundCall) -> bool:
        is_new = edit.name not in self._wrapper.module.code
        if isinstance(edit, AroundCall):
            lines = matchers.findall(self._wrapper.module, matchers.SimpleStatementLine())
            if not (is_new and any(map(self._holds_step, lines))):
                return False
            self._around_call.append(f"{edit.name}()")
        self._definitions |= {edit.name: edit.code} if is_new else {}
        return True

    def _holds_step(self, node: cst.CSTNode) -> bool:
        span = self._wrapper.resolve(PositionProvider)[node]
        return span.start.line <= self._line <= span.end.line

    def _redirect(self, edit: CallInstead, remedy: str | None) -> bool:
        model = self._workload.model_variable or ""
        calls = [call for call in self._calls_on(self._line) if matchers.matches(call.func, matchers.Name(model))]
        if not (calls and can_redirect(self._wrapper.module.bytes, self._line, model, edit.names)):
            return False
        self._redirected |= dict.fromkeys(calls, edit.names[-1])
        self._before_loop.append((remedy, edit.definition))
        return True

    def _calls_on(self, line: int | None) -> list[cst.Call]:
        spans = self._wrapper.resolve(PositionProvider)
        return [call for call in self._calls if line is None or spans[call].start.line <= line <= spans[call].end.line]

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        arguments = list(updated_node.args)
        for keyword, value in self._keywords.get(original_node, {}).items():
            names = _argument_names(original_node)
            if keyword in names:
                at = names.index(keyword)
                arguments[at] = arguments[at].with_changes(value=cst.parse_expression(value))
            else:
                arguments.append(cst.Arg(cst.parse_expression(value), cst.Name(keyword), _EQUALS))
        callee = self._redirected.get(original_node)
        return updated_node.with_changes(args=arguments, func=cst.Name(callee) if callee else updated_node.func)

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._depth += isinstance(node, (cst.For, cst.While))
        return super().on_visit(node)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        result: Any = super().on_leave(original_node, updated_node)
        is_loop = isinstance(original_node, (cst.For, cst.While))
        self._depth -= is_loop
        if not (is_loop or isinstance(original_node, cst.SimpleStatementLine)):
            return result
        if not self._holds_step(original_node):
            return result
        if not is_loop and (contexts := [*filter(None, [self._autocast]), *self._around_call]):
            result = _inside(contexts, result)
        for context in () if self._depth else self._around_loop:
            result = _inside([context], result)
        if self._depth or not self._before_loop:
            return result
        before = [cst.parse_module(text).body for remedy, text in self._before_loop if remedy not in self._covered()]
        return cst.FlattenSentinel([*chain.from_iterable(before), result])


def _callee(call: Any) -> str:
    return (get_full_name_for_node(call.func) or "").rpartition(".")[2]


def _inside(contexts: list[str], statement: Any) -> cst.With:
    block = cst.IndentedBlock([statement.with_changes(leading_lines=[])])
    items = [cst.WithItem(cst.parse_expression(context)) for context in contexts]
    return cst.With(items, block, leading_lines=statement.leading_lines)


def _positional_names(call: cst.Call) -> list[str]:
    full = get_full_name_for_node(call.func) or ""
    first = call.args[0] if call.args and not call.args[0].keyword else None
    # torch.cuda.amp.autocast, however it was imported, takes no device first.
    takes_no_device = full.endswith((".cuda.amp.autocast", ".cpu.amp.autocast")) or (
        first is not None and matchers.matches(first.value, matchers.Name("True") | matchers.Name("False"))
    )
    return (
        ["enabled", "dtype"] if takes_no_device and _callee(call) == "autocast" else _PARAMETERS.get(_callee(call), [])
    )


def _is_turned_off(autocast: cst.Call) -> bool:
    """An island of fp32, which every edit leaves alone."""
    given = dict(zip(_argument_names(autocast), autocast.args, strict=True))
    return "enabled" in given and matchers.matches(given["enabled"].value, matchers.Name("False"))


def _argument_names(call: cst.Call) -> list[str]:
    order = _positional_names(call)
    return [each.keyword.value if each.keyword else (order[at:] or [""])[0] for at, each in enumerate(call.args)]


def _is_an_option(call: cst.Call, keyword: str) -> bool:
    """A literal in its place would leave the script's flag or configuration without effect."""
    given = dict(zip(_argument_names(call), call.args, strict=True)).get(keyword)
    return given is not None and not is_literal(
        ast.parse(f"({cst.Module([]).code_for_node(given.value)})", mode="eval").body
    )
