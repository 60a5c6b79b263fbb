"""The stages of `diffusers-unified check` for a language model of transformers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import BatchEncoding, PreTrainedModel

from ..loading.causal_lm import empty_causal_lm, load_causal_lm
from ..loading.loader import list_weights
from ..loading.options import LoadOptions
from ..loading.transformers_source import TransformersSource
from ..memory.device_map import DISK, Place
from ..memory.units import Unit
from .check import ANSWER_TOKENS, QUESTION, Checkup, Skipped
from .conversation import chat_inputs, check_chats, open_tokenizer
from .placement import describe_placement


class _FirstLayerDone(Exception):
    """Ends a pass before the other layers are read."""


class LanguageModelCheckup(Checkup):
    _model: PreTrainedModel | None = None

    @property
    def stages(self) -> list[Callable[[], str]]:
        return [self.files, self.weights, self.layer, self.load, self.answer]

    def files(self) -> str:
        self.folder = self.repository.open()
        model = empty_causal_lm(self.folder, self.options.dtype_of(""))
        check_chats(model)
        self._tokenizer = open_tokenizer(self.folder)
        source = TransformersSource(self.repository, self.folder)
        source.fetch([""])
        self.units = list_weights({"": model}, source, self.options).units
        layers = [unit.layer for unit in self.units if unit.layer and not unit.auxiliary]
        self.first_layer = f"{layers[0]}." if layers else ""
        return f"{type(model).__name__}: {self.describe_files()}"

    def layer(self) -> str:
        self.need_files()
        if not self.first_layer:
            raise Skipped("the model has no numbered layers")
        return super().layer()

    def load(self) -> str:
        self.need_files()
        self._model = self._load_model(self.options)
        return "; ".join(f"{label.lower()} {text}" for label, text in describe_placement(self._model).items())

    def answer(self) -> str:
        model = self._model
        if model is None:
            raise Skipped("the model did not load")
        inputs = self._question(model)
        output = model.generate(
            **inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        if any(logits.isnan().any() for logits in output.logits):
            raise ValueError(f"The logits for {QUESTION!r} hold NaN.")
        tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        text = str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
        if not text.strip():
            raise ValueError(f"The answer to {QUESTION!r} is empty. Its tokens are {tokens}.")
        return f"{QUESTION!r} gets {text!r} ({len(tokens)} tokens)"

    def describe_choices(self) -> list[str]:
        return [] if self._model is None else self.choices_for(self._model, self._model.dtype, denoises=False)

    def _load_model(self, options: LoadOptions) -> PreTrainedModel:
        self.free_memory()
        return load_causal_lm(self.repository, self.repository.open(), options)

    def _question(self, model: PreTrainedModel) -> BatchEncoding:
        return chat_inputs(self._tokenizer, [{"role": "user", "content": QUESTION}]).to(model.device)

    def _first_layers_output(self, resident: Sequence[Unit]) -> tuple[Tensor, torch.dtype]:
        device = self.budget.main
        # Stacked experts are one tensor, which is resident only if all of them are.
        split = {unit.owner for unit in set(self.units) - set(resident) if unit.weights[0].index}
        kept = [unit for unit in resident if not (unit.weights[0].index and unit.owner in split)]
        places: dict[str, Place] = {"": DISK, **{unit.module: device for unit in kept}}
        model = self._load_model(replace(self.options, device=device, automatic=False, module_devices=places))
        outputs: list[Tensor] = []

        def keep(_: nn.Module, __: object, output: Tensor | tuple[Tensor, ...]) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            outputs.append(hidden.cpu().double().flatten())
            raise _FirstLayerDone

        model.get_submodule(self.first_layer.removesuffix(".")).register_forward_hook(keep)
        with suppress(_FirstLayerDone), torch.no_grad():
            model(**self._question(model))
        return outputs[0], model.dtype
