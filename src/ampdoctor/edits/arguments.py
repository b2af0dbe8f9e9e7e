"""Reads and sets the arguments of a call, however the script passes them."""

import ast

import libcst as cst
from libcst import matchers
from libcst.helpers import get_full_name_for_node

from ampdoctor.edits.draft import is_literal

_EQUALS = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_PARAMETERS = {
    "autocast": ["device_type", "dtype", "enabled"],
    "DataLoader": ["dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers"],
}


def name_of(call: cst.Call) -> str:
    return (get_full_name_for_node(call.func) or "").rpartition(".")[2]


def with_keywords(call: cst.Call, keywords: dict[str, str]) -> cst.Call:
    arguments, names = list(call.args), _argument_names(call)
    for keyword, value in keywords.items():
        if keyword in names:
            at = names.index(keyword)
            arguments[at] = arguments[at].with_changes(value=cst.parse_expression(value))
        else:
            arguments.append(cst.Arg(cst.parse_expression(value), cst.Name(keyword), _EQUALS))
    return call.with_changes(args=arguments)


def _positional_names(call: cst.Call) -> list[str]:
    full = get_full_name_for_node(call.func) or ""
    first = call.args[0] if call.args and not call.args[0].keyword else None
    # torch.cuda.amp.autocast, however it was imported, takes no device first.
    takes_no_device = full.endswith((".cuda.amp.autocast", ".cpu.amp.autocast")) or (
        first is not None and matchers.matches(first.value, matchers.Name("True") | matchers.Name("False"))
    )
    return (
        ["enabled", "dtype"] if takes_no_device and name_of(call) == "autocast" else _PARAMETERS.get(name_of(call), [])
    )


def is_turned_off(autocast: cst.Call) -> bool:
    """An island of fp32, which every edit leaves alone."""
    given = dict(zip(_argument_names(autocast), autocast.args, strict=True))
    return "enabled" in given and matchers.matches(given["enabled"].value, matchers.Name("False"))


def _argument_names(call: cst.Call) -> list[str]:
    order = _positional_names(call)
    return [each.keyword.value if each.keyword else (order[at:] or [""])[0] for at, each in enumerate(call.args)]


def is_an_option(call: cst.Call, keyword: str) -> bool:
    """A literal in its place would leave the script's flag or configuration without effect."""
    given = dict(zip(_argument_names(call), call.args, strict=True)).get(keyword)
    return given is not None and not is_literal(
        ast.parse(f"({cst.Module([]).code_for_node(given.value)})", mode="eval").body
    )
