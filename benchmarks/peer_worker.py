"""Runs a publisher's code on the CPU in float32, in its own environment, for benchmarks/publisher.py.

Arguments: the folder to import from, and the checkpoint. Each line of input is a task; each line of output its time.
"""

import contextlib
import importlib
import json
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image


class SenseNova:
    def __init__(self, checkpoint: str) -> None:
        from transformers import Qwen2Tokenizer

        self.code = importlib.import_module("sensenova_u1.models.neo_unify.modeling_neo_chat")
        self.model = self.code.NEOChatModel.from_pretrained(checkpoint, dtype=torch.float32).eval()
        self.tokenizer = Qwen2Tokenizer.from_pretrained(checkpoint)
        # It casts input pictures to bfloat16 whatever the model's dtype.
        embed = self.model.extract_feature
        self.model.extract_feature = lambda pixels, **options: embed(pixels.float(), **options)

    def draw(self, task: dict) -> torch.Tensor:
        self.code.SYSTEM_MESSAGE_FOR_GEN = task["system_prompt"]
        options = {
            "cfg_scale": task["guidance_scale"],
            "timestep_shift": 3.0,
            "image_size": (task["width"], task["height"]),
            "num_steps": task["num_inference_steps"],
            "batch_size": task.get("num_images_per_prompt", 1),
        }
        if "image" in task:
            pixels = self.model.it2i_generate(self.tokenizer, task["prompt"], [Image.open(task["image"])], **options)
        else:
            pixels = self.model.t2i_generate(self.tokenizer, task["prompt"], **options)
        return (pixels / 2 + 0.5).clamp(0, 1)

    def write(self, task: dict) -> torch.Tensor:
        query = self.model._build_t2i_query(task["prompt"], task["system_prompt"], "<think>\n\n</think>\n\n")
        ids = self.tokenizer(query, return_tensors="pt").input_ids
        self.model.img_context_token_id = self.tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": task["max_new_tokens"], "do_sample": False}
        return self.model.generate(input_ids=ids, **options)


class Hunyuan:
    def __init__(self, checkpoint: str) -> None:
        self._keep_on_the_cpu()
        code = importlib.import_module("hunyuan_image_3.modeling_hunyuan_image_3")
        options = {"attn_implementation": "sdpa", "moe_impl": "eager", "dtype": torch.float32}
        self.model = code.HunyuanImage3ForCausalMM.from_pretrained(checkpoint, **options).eval()
        self.model.load_tokenizer(checkpoint)

    @staticmethod
    def _keep_on_the_cpu() -> None:
        empty = torch.empty
        torch.empty = lambda *size, **options: empty(*size, **{k: v for k, v in options.items() if v != "cuda"})
        torch.Tensor.cuda = lambda tensor: tensor
        torch.cuda.set_device = lambda device: None
        torch.cuda.nvtx.range = lambda name: contextlib.nullcontext()

    def draw(self, task: dict) -> torch.Tensor:
        settings = self.model.generation_config
        settings.diff_infer_steps, settings.diff_guidance_scale = task["num_inference_steps"], task["guidance_scale"]

        def float32_noise(shape, **_):  # it draws in bfloat16
            return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(0))

        with mock.patch("hunyuan_image_3.hunyuan_image_3_pipeline.randn_tensor", float32_noise):
            _, images = self.model.generate_image(
                prompt=task["prompt"],
                image=[task["image"]] if "image" in task else None,
                seed=0,
                image_size=f"{task['height']}x{task['width']}",
                use_system_prompt="custom",
                system_prompt=task["system_prompt"],
                bot_task="think_recaption" if task["think"] else "image",
                **({"max_new_tokens": task["max_new_tokens"]} if task["think"] else {}),
            )
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255

    def write(self, task: dict) -> torch.Tensor:
        inputs = self.model.prepare_model_inputs(mode="gen_text", bot_task="auto", **task)
        length = inputs["input_ids"].shape[1]
        return self.model.generate(**inputs, decode_text=False)[:, length:]


def main() -> None:
    sys.path[0], checkpoint = sys.argv[1:]
    replies, sys.stdout = sys.stdout, sys.stderr
    config = json.loads(Path(checkpoint, "config.json").read_text(encoding="utf-8"))
    peer = (SenseNova if config["model_type"] == "neo_chat" else Hunyuan)(checkpoint)
    for line in sys.stdin:
        task, result_file = json.loads(line)
        started = time.perf_counter()
        with torch.no_grad():
            result = (peer.draw if "height" in task else peer.write)(task)
        elapsed = time.perf_counter() - started
        np.save(result_file, result.numpy())
        print(json.dumps([elapsed, torch.__version__]), file=replies, flush=True)


if __name__ == "__main__":
    main()
