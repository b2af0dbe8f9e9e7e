from __future__ import annotations

from dataclasses import replace

from ...probe.jax.rewriting import Plan


def planned(plan: Plan) -> Plan:
    return replace(plan, half_as="fp32", keeps_state=False)
