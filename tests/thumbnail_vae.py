"""HunyuanImage-3.0's VAE at a sixteenth of its cost, for tests that compare one call with another.

The smallest size that the model takes an input at is 256 x 256, where even the small checkpoint's VAE needs a second:
ten times all the rest of a call. Here every layer and weight still runs, on a scaled-down copy of a large image.
"""

from torch.nn.functional import adaptive_avg_pool3d, interpolate

from diffusers_unified.models.hunyuan_image_3.vae_layers import Decoder, Encoder

_SIDE = 64
_FACTOR = 16  # pixels to a latent


def install(monkeypatch):
    monkeypatch.setattr(Encoder, "forward", _on_a_thumbnail(Encoder.forward, _SIDE))
    monkeypatch.setattr(Decoder, "forward", _on_a_thumbnail(Decoder.forward, _SIDE // _FACTOR))


def _on_a_thumbnail(forward, side):
    def run(module, video):
        frames, height, width = video.shape[2:]
        if height * width <= 2 * side**2:
            return forward(module, video)
        output = forward(module, adaptive_avg_pool3d(video.float(), (frames, side, side)).to(video.dtype))
        whole = (output.shape[2], height * output.shape[3] // side, width * output.shape[4] // side)
        return interpolate(output, whole, mode="trilinear")

    return run
