import pytest
import torch
from torch._dynamo.utils import counters

from tests import rank_tasks, tiny, tiny_flux
from tests.marks import small_images
from tests.ranks import slow


class Graphs(list):
    """A backend that keeps what it is given."""

    def __call__(self, graph, _):
        self.append(graph)
        return graph.forward

    def fuse_norm_and_rotary(self):
        """Whether one graph has the heads' norms, their rotation and the attention that follows."""
        return any(all(part in graph.code for part in ("rms_norm", "cos", "atten")) for graph in self)


@pytest.fixture(autouse=True)
def fresh_compiler():
    counters.clear()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["sensenova-u1-dense", pytest.param(tiny.SENSENOVA, marks=slow), tiny.HUNYUAN])
@small_images
def test_layers_break_only_at_the_experts_and_a_new_prompt_compiles_nothing(name):
    pipe, graphs = tiny.load(name), Graphs()
    first, second = (
        {"prompt": "a red fox"},
        {"prompt": "two much longer dogs in the snow", "system_prompt": "Paint it."},
    )
    expected = tiny.draw(pipe, **second)
    pipe.transformer.compile_repeated_blocks(backend=graphs, fullgraph=name == "sensenova-u1-dense")
    tiny.draw(pipe, **first)
    compiled = len(graphs)
    tiny.assert_same(tiny.draw(pipe, **second), expected)
    assert len(graphs) == compiled and graphs.fuse_norm_and_rotary()
    assert all("dispatch" in reason for reason in counters["graph_break"])


@pytest.mark.parametrize("quantization", [None, pytest.param("int4", marks=slow)])
def test_flux_blocks_compile_whole_and_once(flux, quantization):
    pipe, graphs = tiny.load(flux, quantization_config=quantization), Graphs()
    pipe.enable_step_cache("first-block")
    expected = tiny_flux.draw(pipe, "a longer dog")
    pipe.transformer.compile_repeated_blocks(backend=graphs, fullgraph=True)
    tiny_flux.draw(pipe, "a fox")
    compiled = len(graphs)
    tiny.assert_same(tiny_flux.draw(pipe, "a longer dog"), expected)
    assert len(graphs) == compiled <= 3 and graphs.fuse_norm_and_rotary()


@slow
@pytest.mark.parametrize("name", ["sensenova-u1-dense", tiny.HUNYUAN, "flux"])
def test_inductor_gives_the_same_picture(name, flux):
    pipe, draw = (tiny.load(flux), tiny_flux.draw) if name == "flux" else (tiny.load(name), tiny.draw)
    expected = draw(pipe)
    pipe.transformer.compile_repeated_blocks()
    tiny.assert_same(draw(pipe), expected)
    assert counters["stats"]["unique_graphs"]


def test_streamed_layers_are_refused(flux):
    for checkpoint in (*tiny.FAMILIES, flux):
        with pytest.raises(ValueError, match="cannot be compiled"):
            rank_tasks.load(checkpoint, streamed=True).transformer.compile_repeated_blocks()
