"""Choose sixteen evenly spaced levels for each group of weights."""

import torch
from torch import Tensor

_CHUNK_VALUES = 2**17  # stays in a core's cache through all the trials
_MAX_CODE = 15
# Each trial stretches the group's range over this many steps, and starts it this far from level 0.
_TRIALS = ((15, 0), (15.4, -0.2), (15.4, -0.45), (15.4, 0.05))


def round_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """(groups, size) -> codes of 0 to 15, and (groups, 2) in bfloat16: the step and the value of code 8."""
    chunks = groups.split(_CHUNK_VALUES // groups.shape[1]) if groups.is_cpu else [groups]
    codes = []
    scales = []
    for chunk in chunks:
        chunk_codes, chunk_scales = _round(chunk.float())
        codes.append(chunk_codes)
        scales.append(chunk_scales)
    return torch.cat(codes), torch.cat(scales)


def _round(values: Tensor) -> tuple[Tensor, Tensor]:
    """Spanning the whole range wastes levels on the extremes. Each trial's codes get their least-squares line."""
    group_size = values.shape[1]
    low = values.amin(dim=1, keepdim=True)
    high = values.amax(dim=1, keepdim=True)
    span = (high - low).clamp_min(1e-30)
    normalised = (values - low) / span
    mean = normalised.mean(dim=1, keepdim=True)
    centred = normalised - mean
    fits = []
    for steps, start in _TRIALS:
        codes = torch.mul(normalised, steps).add_(start).round_().clamp_(0, _MAX_CODE)
        sums = [part.sum(dim=1) for part in (codes, codes * codes, codes * centred)]
        fits.append(torch.stack(sums))
    total, squares, cross = torch.stack(fits, dim=-1)
    code_spread = (squares - total * total / group_size).clamp_min(1e-6)
    slope = cross / code_spread
    best = (slope * cross).argmax(dim=1, keepdim=True)  # the most variance explained
    slope = slope.gather(1, best)
    mean_code = total.gather(1, best) / group_size
    step = slope * span
    centre = low + (mean + (8 - mean_code) * slope) * span
    scales = torch.cat([step, centre], dim=1).bfloat16()
    # The codes are chosen for the scales as they are stored.
    step, centre = scales.float().split(1, dim=1)
    codes = (values - centre).div_(step.clamp_min(1e-30)).round_().add_(8).clamp_(0, _MAX_CODE)
    return codes.to(torch.uint8), scales
