import pytest

from tests.ranks import slow
from tests.tiny import run_python

CHECK = """
import diffusers, diffusers.pipelines, diffusers_unified
from transformers.quantizers import AutoHfQuantizer
assert AutoHfQuantizer.supports_quant_method({"quant_method": "diffusers_unified"})
assert diffusers.SenseNovaU1Pipeline is diffusers_unified.SenseNovaU1Pipeline
assert diffusers.HunyuanImage3Pipeline is diffusers_unified.HunyuanImage3Pipeline
assert diffusers.pipelines.diffusers_unified is diffusers_unified
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
path = "tests/data/checkpoints/sensenova-u1-dense"
model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(path))
assert isinstance(model, diffusers_unified.SenseNovaU1Model)
assert isinstance(AutoProcessor.from_pretrained(path), diffusers_unified.SenseNovaU1Processor)
waiting = [finder.module for finder in sys.meta_path if "diffusers_unified" in type(finder).__module__]
assert not set(waiting) & set(sys.modules), waiting
print("registered")
"""


@pytest.mark.parametrize(
    "opening",
    [
        "import diffusers; import diffusers_unified",
        "import diffusers_unified, importlib.util; importlib.util.find_spec('diffusers'); import diffusers",
        pytest.param("from diffusers_unified import HunyuanImage3Model", marks=slow),
    ],
)
def test_any_order_of_imports(opening):
    assert run_python("-c", f"import sys; {opening}{CHECK}") == "registered\n"


def test_importing_the_package_and_the_command_line_loads_no_heavy_library():
    script = "import sys, diffusers_unified.cli.main as m; m.build_parser().format_help(); print(*sys.modules)"
    assert not {"torch", "diffusers", "transformers", "numpy"} & set(run_python("-c", script).split())
