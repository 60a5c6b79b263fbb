import pytest
import torch

from diffusers_unified import AutoencoderKLHunyuanImage3
from diffusers_unified.models.hunyuan_image_3.vae_layers import FrameConvolution
from diffusers_unified.pipelines.hunyuan_image_3 import diffusion_head
from tests import tiny
from tests.marks import small_images
from tests.peak_memory import peak_bytes


@pytest.fixture
def vae():
    torch.manual_seed(0)
    vae = AutoencoderKLHunyuanImage3([32, 64, 64], 1, latent_channels=8, ffactor_spatial=4, sample_size=32)
    return vae.requires_grad_(False)


@pytest.mark.parametrize("frames", [1, 2, 4])
def test_frame_by_frame_equals_the_3d_convolution(frames):
    layer, video = FrameConvolution(4, 6), torch.randn(2, 4, frames, 5, 7)
    expected = torch.nn.functional.conv3d(video, layer.weight, layer.bias, padding=1)
    torch.testing.assert_close(layer(video), expected)
    torch.testing.assert_close(layer(video, last_only=True), expected[:, :, -1:])


@pytest.mark.parametrize("grid", [(8, 8), (3, 20), (9, 15), (23, 16)])
def test_tiles_are_put_back_in_place(vae, grid, monkeypatch):
    def enlarge(latents):
        assert max(latents.shape[2:]) <= 8
        return latents[:, :3].repeat_interleave(4, dim=2).repeat_interleave(4, dim=3)

    latents = torch.randn(2, 8, *grid)
    monkeypatch.setattr(vae, "_decode_whole", enlarge)
    vae.enable_tiling()
    torch.testing.assert_close(
        vae.decode(latents).sample, torch.nn.functional.interpolate(latents[:, :3], scale_factor=4)
    )


def test_tiling_saves_memory_and_can_be_turned_off(vae):
    latents = torch.randn(1, 8, 24, 24)
    whole, whole_peak = vae.decode(latents).sample, peak_bytes(lambda: vae.decode(latents))
    assert 0.6 < whole_peak / vae.decoding_bytes(96, 96) < 1.2
    vae.enable_tiling()
    assert peak_bytes(lambda: vae.decode(latents)) < whole_peak / 3
    vae.disable_tiling()
    assert torch.equal(vae.decode(latents).sample, whole)


@small_images
def test_the_pipeline_tiles_when_memory_is_short(hunyuan, monkeypatch):
    hunyuan.vae.register_to_config(sample_size=32)
    monkeypatch.setattr(diffusion_head, "free_bytes", lambda _: 0)
    with pytest.warns(UserWarning, match="decoded in tiles"), tiny.recorded(hunyuan.vae.decoder) as tiles:
        assert tiny.draw(hunyuan).shape == (1, 3, 32, 64)
    assert len(tiles) == 3
