"""Puts a subclass in the place of a layer. Its weights, and so the checkpoints, stay as they are."""

from collections.abc import Callable

from ampdoctor.edits.draft import Draft, Drafts, callee
from ampdoctor.record.results import Rewrite
from ampdoctor.record.setting import Hunk, SourceEdit

_PADDED = '''
class {name}({base}):
    """Pads its sizes to multiples of 64 on each call, which the fast kernels need."""

    def forward(self, x):
        rows, columns = (-size % 64 if size % 8 else 0 for size in self.weight.shape)
        weight = {pad}(self.weight, (0, columns, 0, rows))
        bias = None if self.bias is None else {pad}(self.bias, (0, rows))
        y = {linear}({pad}(x, (0, columns)) if columns else x, weight, bias)
        return y[..., : self.out_features].contiguous()
'''
_PATCH = '''
class {name}({base}):
    """Where the kernel covers the whole input, a convolution is a linear layer."""

    def forward(self, x):
        if x.shape[1:] != self.weight.shape[1:] or any(self.padding) or x.dim() != self.weight.dim():
            return super().forward(x)
        y = {linear}(x.flatten(1), self.weight.flatten(1), self.bias)
        return y.view(*y.shape, *[1] * len(self.kernel_size))
'''
_HALF_NORM = '''
class {name}({base}):
    """Stays in its input's dtype under autocast. The kernel still sums in fp32."""

    def forward(self, x):
        weights = [each if each is None else each.to(x.dtype) for each in (self.weight, self.bias)]
        with {autocast}(x.device.type, enabled=False):
            return {norm}(x, self.{size}, *weights, self.eps)
'''
_NORMS = {"LayerNorm": ("layer_norm", "normalized_shape"), "GroupNorm": ("group_norm", "num_groups")}


def pad_linear(rewrite: Rewrite) -> SourceEdit:
    def names(draft: Draft, _: str) -> dict[str, str]:
        return {name: draft.torch(f"nn.functional.{name}") for name in ("pad", "linear")}

    return SourceEdit("a linear layer that pads its sizes", _subclassed(rewrite, ("Linear",), "Padded", _PADDED, names))


def convolve_as_linear(rewrite: Rewrite) -> SourceEdit:
    def names(draft: Draft, _: str) -> dict[str, str]:
        return {"linear": draft.torch("nn.functional.linear")}

    hunks = _subclassed(rewrite, ("Conv1d", "Conv2d", "Conv3d"), "Patch", _PATCH, names)
    return SourceEdit("the convolution as a linear layer", hunks)


def keep_norms_in_half(rewrite: Rewrite) -> SourceEdit:
    def names(draft: Draft, kind: str) -> dict[str, str]:
        function, size = _NORMS[kind]
        return {"autocast": draft.torch("autocast"), "norm": draft.torch(f"nn.functional.{function}"), "size": size}

    hunks = _subclassed(rewrite, tuple(_NORMS), "Half", _HALF_NORM, names)
    return SourceEdit("norms kept in half precision", hunks, "precision")


def _subclassed(
    rewrite: Rewrite, kinds: tuple[str, ...], prefix: str, template: str, names: Callable[[Draft, str], dict[str, str]]
) -> list[Hunk]:
    drafts = Drafts()
    for file, line in rewrite.sites:
        draft = drafts[file]
        for call in draft.calls(*kinds, line=line):
            kind = str(callee(call))
            draft.define(template.format(name=prefix + kind, base=draft.text(call.func), **names(draft, kind)))
            draft.replace(call.func, prefix + kind)
    return drafts.hunks("a library makes the layer")
