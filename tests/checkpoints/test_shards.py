import math
import random

import torch
from safetensors.torch import load_file

from diffusers_unified.checkpoints.shards import lay_out_shards, write_tensor


def test_large_tensors_adjoin_in_order_and_every_tensor_is_aligned(tmp_path):
    rng, tensors = random.Random(0), {}
    for index in range(40):
        size = rng.choice([1, 7, 2**15, 2**15 + 1, 2**16])
        tensors[f"t{index}"] = torch.full((size,), index, dtype=rng.choice([torch.uint8, torch.bfloat16, torch.int64]))
    places = lay_out_shards(tmp_path, "model", {name: tensor.to("meta") for name, tensor in tensors.items()}, "1GB")
    assert all(place.offset % place.dtype.itemsize == 0 for place in places.values())
    large = [places[name] for name in tensors if math.prod(places[name].shape) in (2**15, 2**16)]
    assert [place.offset + place.nbytes for place in large[:-1]] == [place.offset for place in large[1:]]
    for name, tensor in tensors.items():
        write_tensor(places[name], tensor)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, atol=0, rtol=0)
