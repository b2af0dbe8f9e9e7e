import torch
from in_process import running
from torch import nn

from ampdoctor.probe import wire


class Pair(nn.Linear):
    def forward(self, x):
        return super().forward(x), x


class Player:
    def __init__(self):
        self.critic = nn.Linear(2, 1)

    def score(self, x):
        return self.critic(x)


def test_each_model_call_of_the_step_is_noted_with_its_name_and_what_it_returns():
    first, second, player = nn.Sequential(nn.Linear(2, 2)), Pair(2, 2), Player()

    def step():
        for x in torch.ones(1, 2):
            hidden = first(x)
            with torch.autocast("cpu", enabled=False):
                hidden, _ = second(hidden)
            player.score(hidden).backward()

    with running(step, "as-written") as carry_out:
        script = carry_out(wire.Observe(3)).script
    calls = script.calls
    found = [(each.callee, each.name_at_loop, each.is_torchs, each.sets_autocast, each.returns_fp32) for each in calls]
    assert found == [
        ("first", "first", True, False, True),
        ("second", "second", False, True, False),
        ("self.critic", None, True, False, True),
    ]
    assert calls[0].site == script.loop_site == (__file__, step.__code__.co_firstlineno + 2)
