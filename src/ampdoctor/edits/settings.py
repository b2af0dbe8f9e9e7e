"""Turns the ingredients of a recipe into edits of the user's source, where they are plain ones."""

from copy import copy

import libcst as cst
from libcst import matchers
from libcst.metadata import MetadataWrapper

from ampdoctor.changes import options_of
from ampdoctor.edits.arguments import is_an_option, is_turned_off, name_of
from ampdoctor.edits.plan import Plan, carried_out, holds
from ampdoctor.edits.step_call import can_redirect
from ampdoctor.frameworks import words_for
from ampdoctor.frameworks.options import choosing
from ampdoctor.frameworks.torch import DTYPES
from ampdoctor.record.profile import HALF
from ampdoctor.record.script import ModelCall, Script
from ampdoctor.record.setting import Change, RemedyUse
from ampdoctor.remedies import catalog
from ampdoctor.remedies.spec import AroundCall, BeforeLoop, CallInstead, Define, Edit, SetKeywords, Workload


class Editor:
    """Collects edits with `add`, for the file in which the step begins."""

    def __init__(self, source: bytes, script: Script, workload: Workload, device: str) -> None:
        self._source = MetadataWrapper(cst.parse_module(source))
        self._script, self._workload, self._device = script, workload, device
        file, self._line = site = script.site or ("", 0)
        self._model_calls = [call for call in script.calls if call.site[0] == file] or [ModelCall(site, None)]
        self._loop_line = script.loop_site[1] if script.loop_site and script.loop_site[0] == file else self._line
        self._plan = Plan()

    def add(self, change: Change) -> bool:
        """False when the change is no plain edit of this source. No part of it is then made."""
        before = Plan(**{name: copy(value) for name, value in vars(self._plan).items()})
        if not (is_made := self._add(change)):
            self._plan = before
        return is_made

    def edited(self) -> bytes:
        return carried_out(self._plan, self._source, self._line, self._loop_line, self._covered())

    def _add(self, change: Change) -> bool:
        # A variable's own line in the script comes later, and would undo ours.
        if change.edits or change.args or change.env.keys() & self._script.sets_variables.keys():
            return False
        for name, value in change.env.items():
            self._plan.variables.append(
                f"os.environ.pop({name!r}, None)" if value is None else f"os.environ[{name!r}] = {value!r}"
            )
        if change.precision:
            return self._set_precision(change.precision)
        return all(map(self._add_remedy, change.remedies))

    def _set(self, callee: str, line: int | None = None, /, **keywords: str) -> bool:
        calls = [call for call in self._calls_on(line) if name_of(call) == callee]
        calls = [call for call in calls if not (callee == "autocast" and is_turned_off(call))]
        self._plan.keywords += [(call, keywords) for call in calls]
        return bool(calls) and not any(is_an_option(call, keyword) for call in calls for keyword in keywords)

    def _set_precision(self, precision: str) -> bool:
        script = self._script
        is_given = any(choosing(origin, precision) for origin in script.origins.get("precision", ()))
        if script.casts_weights or precision == "ieee" or is_given:
            return False
        if precision == "tf32":
            self._plan.before_loop.append((None, 'torch.set_float32_matmul_precision("high")'))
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
            self._add_autocast(f'torch.autocast("{self._device}", {DTYPES[precision]})')
        return True

    def _add_autocast(self, context: str) -> None:
        """An output that the script keeps is fp32 again, as under a recipe. It may go to NumPy, or to a loss."""
        for call in (each for each in self._model_calls if not each.sets_autocast):
            for statement in self._statements_on(call.site[1]):
                self._plan.contexts.append((statement, context))
                kept = [each.value for each in statement.body if isinstance(each, (cst.Assign, cst.Return))]
                self._plan.widened |= {each for each in self._calls_of(call) if call.returns_fp32 and each in kept}

    def _add_remedy(self, remedy: RemedyUse) -> bool:
        spec, made = catalog()[remedy.name], self._plan.remedies
        if remedy.name in self._script.edit_obstacles:
            return False
        if spec.in_others_edit:
            return spec.needs in made
        made.add(remedy.name)
        if remedy.name in self._covered():
            return True
        edits = spec.edit(options_of(remedy), self._workload)
        return bool(edits) and all(self._add_edit(edit, remedy.name) for edit in edits)

    def _covered(self) -> set[str | None]:
        return {catalog()[name].covers_edit_of for name in self._plan.remedies} - {None}

    def _add_edit(self, edit: Edit, remedy: str | None = None) -> bool:
        if isinstance(edit, SetKeywords):
            return self._set(edit.callee, edit.line, **edit.keywords)
        if isinstance(edit, CallInstead):
            return self._redirect(edit, remedy)
        if isinstance(edit, (Define, AroundCall)):
            return self._define(edit)
        if isinstance(edit, BeforeLoop):
            self._plan.before_loop.append((remedy, edit.statement))
        else:
            self._plan.around_loop.append(edit.context)
        return True

    def _define(self, edit: Define | AroundCall) -> bool:
        is_new = edit.name not in self._source.module.code
        self._plan.definitions |= {edit.name: edit.code} if is_new else {}
        if isinstance(edit, Define):
            return True
        statements = [each for call in self._model_calls for each in self._statements_on(call.site[1])]
        self._plan.contexts += [(each, f"{edit.name}()") for each in statements]
        return is_new and bool(statements)

    def _redirect(self, edit: CallInstead, remedy: str | None) -> bool:
        own = [each for each in self._model_calls if each.callee == edit.model == each.name_at_loop]
        calls = [call for each in own for call in self._calls_of(each)]
        self._plan.callees |= dict.fromkeys(calls, edit.names[-1])
        self._plan.before_loop.append((remedy, edit.definition))
        source, is_plain = self._source.module.bytes, bool(calls) and edit.model.isidentifier()
        return is_plain and all(can_redirect(source, each.site[1], edit.model, edit.names) for each in own)

    def _calls_of(self, model: ModelCall) -> list[cst.Call]:
        code = self._source.module.code_for_node
        return [call for call in self._calls_on(model.site[1]) if code(call.func) == model.callee]

    def _calls_on(self, line: int | None) -> list[cst.Call]:
        found = (cst.ensure_type(each, cst.Call) for each in matchers.findall(self._source.module, matchers.Call()))
        return [call for call in found if line is None or holds(self._source, call, line)]

    def _statements_on(self, line: int) -> list[cst.SimpleStatementLine]:
        found = matchers.findall(self._source.module, matchers.SimpleStatementLine())
        return [cst.ensure_type(each, cst.SimpleStatementLine) for each in found if holds(self._source, each, line)]
