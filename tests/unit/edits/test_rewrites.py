"""Each rewrite's result is run beside the original."""

import textwrap

import pytest
import torch
from conftest import recent

from ampdoctor.edits.draft import NoEdit
from ampdoctor.edits.hunks import edited_files
from ampdoctor.edits.rewrites import REWRITES
from ampdoctor.record.results import Rewrite

HEAD = "import math\nimport torch\nfrom torch import nn\nimport torch.nn.functional as F\n"


@pytest.fixture
def rewritten(tmp_path):
    """Gives the names that the source defines before and after, and the new text. A site is marked `# here`."""

    def rewrite(name, source, head=HEAD, newline="\n", **options):
        path, text = tmp_path / "modèle.py", head + textwrap.dedent(source)
        path.write_text(text, newline=newline)
        sites = [(str(path), number) for number, line in enumerate(text.splitlines(), 1) if "# here" in line]
        edit = REWRITES[name](Rewrite(name, sites, **options))
        after = edited_files([edit])[str(path)].decode()
        scopes = {}, {}
        for code, scope in zip((text, after), scopes, strict=True):
            torch.manual_seed(0)
            exec(code, scope)
        return *scopes, after

    return rewrite


ATTENTION = {
    "one line": "return (q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5).softmax(-1) @ v  # here",
    "no scale": "return torch.matmul(torch.softmax(torch.matmul(q, k.mT), dim=-1), v)  # here",
    "scaled queries": "return ((q * 0.3) @ k.transpose(2, 3)).softmax(dim=3) @ v  # here",
    "a causal buffer": """
        att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        T = 6
        att = att.masked_fill(self.lower[:, :, :T, :T] == 0, float("-inf"))
        att = F.softmax(att, dim=-1)  # here
        att = self.drop(att)
        return att @ v""",
    "an optional mask with a finite value": """
        scores = torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(8)
        if keep is not None:
            scores = scores.masked_fill(keep == 0, -1e9)
        weights = scores.softmax(dim=-1)  # here
        if self.drop is not None:
            weights = self.drop(weights)
        return torch.matmul(weights, v)""",
    "a mask in place": """
        s = q @ k.transpose(-2, -1)
        s /= 3
        s.masked_fill_(~keep, -torch.inf)
        s = F.dropout(s.float().softmax(-1).type_as(q), p=0.2, training=self.training)  # here
        s = s @ v
        return s""",
    "einsum and a bias": """
        dots = torch.einsum("b h i d, b h j d -> b h i j", q, k) * 0.25 + self.bias
        attn = self.attend(dots)  # here
        return torch.einsum("bhij,bhjd->bhid", attn, v)""".replace("self.attend", "self.softmax"),
    "a band, which is not causal": """
        att = (q @ k.mT).masked_fill(self.band == 0, float("-inf")).softmax(-1)  # here
        return att @ v""",
}
LAYER = """
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.softmax, self.bias = nn.Dropout(0.1), nn.Softmax(-1), nn.Parameter(torch.randn(2, 6, 6))
        self.register_buffer("lower", torch.tril(torch.ones(9, 9)).view(1, 1, 9, 9))
        self.band = torch.tril(torch.ones(6, 6), 2)

    def forward(self, q, k, v, keep):
        {}
layer = Layer().eval()
"""


@recent
@pytest.mark.parametrize("form", ATTENTION)
def test_attention_gives_the_same_result_in_one_call(rewritten, form):
    before, after, text = rewritten("fused-attention", LAYER.format(ATTENTION[form].strip()), dimensions=4)
    inputs = (*torch.randn(3, 3, 2, 6, 8), torch.arange(6) < torch.tensor([6, 3, 1]).view(3, 1, 1, 1))
    torch.testing.assert_close(after["layer"](*inputs), before["layer"](*inputs))
    assert "F.scaled_dot_product_attention(" in text and "softmax(" not in text.partition("def forward")[2]
    assert ("is_causal" in text) == (form == "a causal buffer")
    has_dropout = "drop" in ATTENTION[form]
    assert torch.equal(after["layer"].train()(*inputs), after["layer"](*inputs)) != has_dropout


@recent
def test_attention_in_three_dimensions_gets_a_fourth_and_keeps_windows_line_ends(rewritten):
    source = """
        def attend(q, k, v):
            é = bmm(q, k.transpose(1, 2)).softmax(2)  # here
            return bmm(é, v)
    """
    before, after, text = rewritten("fused-attention", source, "from torch import bmm\n", "\r\n", dimensions=3)
    inputs = torch.randn(3, 2, 5, 8)
    torch.testing.assert_close(after["attend"](*inputs), before["attend"](*inputs))
    assert "q[None]" in text and text.count("\n") == text.count("\r\n")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("w = (q @ k.mT).softmax(-1)  # here\n        return w @ v, w", "also uses the attention weights"),
        ("w = (q @ k.mT).softmax(-1)  # here\n        self.kept = w\n        return w @ v", "also uses"),
        ("return (q @ k.mT).softmax(-2) @ v  # here", "steps other than"),
        ("return torch.tanh(q @ k.mT).softmax(-1) @ v  # here", "steps other than"),
        ("s = q @ k.mT\n        q = 2 * q\n        return s.softmax(-1) @ v  # here", "inputs change"),
    ],
)
def test_attention_that_a_fused_call_cannot_replace_is_left_alone(rewritten, body, reason):
    with pytest.raises(NoEdit, match=reason):
        rewritten("fused-attention", LAYER.format(body), dimensions=4)


def test_totals_lists_and_plain_values_are_read_only_where_they_are_used(rewritten):
    source = """
        def epoch(losses):
            total, correct, history, shown = 0.0, 0, [], []
            for step, loss in enumerate(losses):
                total += loss.item() * 3  # here
                correct += (losses > loss).sum().item()  # here
                history.append(loss.item())  # here
                latest = float(loss)  # here
                if step % 200 == 0:
                    shown.append(f"{total / (step + 1):.6f} {correct} {latest}")
            return total, correct, sum(history), shown
    """
    before, after, text = rewritten("later-reads", source)
    losses = torch.rand(500).bfloat16()
    assert repr(after["epoch"](losses)) == repr(before["epoch"](losses))
    assert not any(".item()" in line or "float(" in line for line in text.splitlines() if "# here" in line)


@pytest.mark.parametrize(
    "source",
    [
        "def f(loss):\n    print(loss.item())  # here",
        "total = 0\ndef show():\n    print(total)\nfor loss in torch.ones(2):\n    total += loss.item()  # here",
        "def f(loss, seen):\n    seen.append(loss.item())  # here",
        "def f(loss):\n    a = []\n    b = a\n    a.append(loss.item())  # here\n    return b",
    ],
)
def test_a_value_that_others_may_see_is_still_read(rewritten, source):
    with pytest.raises(NoEdit):
        rewritten("later-reads", source)


@recent
@pytest.mark.parametrize(
    "branch",
    [
        "if h.dtype == torch.float16 and torch.isinf(h).any():  # here\n        h = torch.clamp(h, -64000, 64000)",
        "if h.isinf().any():  # here\n        top = 64000\n        h = h.clamp(min=-top, max=top)",
        "if h.abs().max() > 10:  # here\n        h = h.clamp(-3, 3) / 2",
    ],
)
def test_a_condition_no_longer_reads_a_tensor(rewritten, branch):
    before, after, _ = rewritten("no-conditions", f"def guard(h):\n    {branch}\n    return h\n")
    for values in ([1.0, -2.0], [1.0, float("inf")]):
        h = torch.tensor(values).half()
        assert torch.equal(after["guard"](h), before["guard"](h))
    assert after["guard"](h.to("meta")).is_meta  # which has no value to read


def test_a_condition_with_an_effect_stays(rewritten):
    with pytest.raises(NoEdit):
        rewritten("no-conditions", "def f(h):\n    if h.isinf().any():  # here\n        raise ValueError")


def test_only_uploads_stop_blocking_and_never_from_a_buffer_that_is_used_again(rewritten):
    source = "def f(x, y, d):\n    return x.to(d), y.cuda(), y.to('cpu')  # here\n"
    *_, text = rewritten("non-blocking-copies", source)
    assert "x.to(d, non_blocking=True), y.cuda(non_blocking=True), y.to('cpu')" in text
    with pytest.raises(NoEdit):
        rewritten("non-blocking-copies", f"{source}def staging():\n    return torch.empty(3, pin_memory=True)\n")


@pytest.mark.parametrize(
    ("name", "layer", "shapes", "absent"),
    [
        ("padded-linear", "nn.Linear(13, 1001)", [(4, 3, 13)], (13, 1001)),
        ("convolution-as-linear", "nn.Conv3d(3, 8, (2, 4, 4))", [(5, 3, 2, 4, 4), (5, 3, 2, 8, 8)], "aten::conv3d"),
        ("half-norms", "nn.LayerNorm(8)", [(4, 8)], None),
        ("half-norms", "nn.GroupNorm(2, 8)", [(4, 8, 3)], None),
    ],
)
def test_a_subclass_keeps_the_results_and_the_checkpoints(rewritten, name, layer, shapes, absent):
    before, after, _ = rewritten(name, f"model = nn.Sequential({layer})  # here\n")
    assert type(after["model"][0]) is not type(before["model"][0])
    torch.testing.assert_close(after["model"].state_dict(), before["model"].state_dict())
    for x in map(torch.randn, shapes):
        torch.testing.assert_close(after["model"](x), before["model"](x))
    with torch.profiler.profile(record_shapes=True) as profile:
        after["model"](torch.randn(shapes[0]))
    products = [tuple(event.input_shapes[2]) for event in profile.events() if event.name == "aten::addmm"]
    assert absent not in (*products, *(event.name for event in profile.events()))


def test_groups_with_the_same_settings_are_merged(rewritten):
    source = """
        weights = [nn.Parameter(torch.ones(2)) for _ in range(6)]
        optimizer = torch.optim.SGD([{"params": w, "lr": 1 + n % 2} for n, w in enumerate(weights)], lr=1)  # here
        sum(weights).sum().backward()
        optimizer.step()
    """
    before, after, _ = rewritten("merged-groups", source, callees=["SGD"])
    assert len(after["optimizer"].param_groups) == 2
    torch.testing.assert_close(after["weights"], before["weights"])


def test_an_edit_that_overrides_an_option_says_what_to_do_instead(tmp_path):
    path = tmp_path / "a.py"
    rewrite = Rewrite("half-adapters", [(str(path), 0)])
    path.write_text("model = get_peft_model(base, config)\n")
    edit = REWRITES["half-adapters"](rewrite)
    assert edit.by_hand is None and edit.hunks[0].new == [
        "model = get_peft_model(base, config, autocast_adapter_dtype=False)\n"
    ]
    path.write_text("model = get_peft_model(base, config, autocast_adapter_dtype=args.wide)\n")
    assert "`args.wide`" in REWRITES["half-adapters"](rewrite).by_hand


@recent
@pytest.mark.parametrize("update", ["sgd.step()  # here", "if True: sgd.step(); weight.grad = None  # here"])
def test_a_step_goes_through_the_scaler(rewritten, update):
    source = f"""
        weight, grad_scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu", 8)
        sgd = torch.optim.SGD([weight], lr=1)
        for _ in range(2):
            sgd.zero_grad()
            grad_scaler.scale(weight).backward()
            {update}
    """
    before, after, _ = rewritten("step-through-scaler", source)
    assert (before["weight"].item(), after["weight"].item()) == (-16, -2)


@recent
def test_a_second_loss_is_scaled_too(rewritten):
    source = """
        weight, grad_scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu", 8)
        grad_scaler.scale(weight).backward()
        (weight + weight).backward(retain_graph=True)  # here
    """
    before, after, _ = rewritten("scale-the-loss", source)
    assert (before["weight"].grad.item(), after["weight"].grad.item()) == (10, 24)
