"""Share a budget between the components of a saved pipeline.

diffusers' own loader opens them one at a time, and hands each the whole of `max_memory`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..memory.budget import Budget
from ..memory.plan import DoesNotFit, minimum_bytes, total_bytes
from ..memory.units import Unit

_AUXILIARY_SHARE = 32


def share_of(component: str, units: Mapping[str, Sequence[Unit]], budget: Budget) -> Budget:
    """Unless all fits, auxiliary models get little more than read buffers, and the main model gets the rest."""
    device, allowed = budget.main, budget.devices[budget.main]
    sizes = {name: total_bytes(own) for name, own in units.items()}
    auxiliary = [name for name, own in units.items() if all(unit.auxiliary for unit in own)]
    shares = {name: sizes[name] for name in auxiliary}
    if sum(sizes.values()) > allowed:
        least = {name: minimum_bytes(own, device) for name, own in units.items()}
        if (spare := allowed - sum(least.values())) < 0:
            raise DoesNotFit(device, sum(least.values()), allowed)
        shares = {name: min(sizes[name], least[name] + spare // _AUXILIARY_SHARE) for name in auxiliary}
    if component in auxiliary:
        return Budget({device: shares[component]})
    # Each auxiliary model's read buffers on the host are no larger than its share of the device.
    taken = sum(shares.values())
    host = None if budget.host is None else max(budget.host - taken, 0) or None
    return replace(budget, devices={**budget.devices, device: allowed - taken}, host=host)
