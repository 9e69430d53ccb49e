"""The small chat model that experiments fine-tune on the CPU."""

import copy
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save

from stanchion.common.files.stored import replace_atomically
from stanchion.common.lm.loading import Model, Tokenizer, decoder_blocks, load_model
from stanchion.common.lm.losses import Dialogues
from stanchion.common.training import descend, seeded

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model's own template, without the system message that would double a prompt's length.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def load_chat_model(blocks: int | None = None) -> tuple[Model, Tokenizer]:
    """With fewer `blocks` for a quick run."""
    model, tokenizer = load_model(NAME, device="cpu")
    if blocks is not None:
        del decoder_blocks(model)[blocks:]
        model.config.num_hidden_layers = blocks
    tokenizer.chat_template = _TEMPLATE
    model.set_attn_implementation("eager")  # whose backward pass is the faster on short texts
    return model, tokenizer


def tuned_with_lora(
    path: Path,
    start: Model,
    tokenizer: Tokenizer,
    pairs: list[tuple[str, str]],
    *,
    epochs: int,
    rank: int,
    seed: int,
) -> Model:
    """A copy with an adapter on all linear maps, whose weights are kept at `path`."""
    config = peft.LoraConfig(r=rank, lora_alpha=4 * rank, target_modules="all-linear")
    with seeded(seed):
        model: Model = peft.get_peft_model(copy.deepcopy(start), config)
    weights = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    if not path.exists():
        dialogues = Dialogues(model, tokenizer)
        examples = dialogues.examples("pairs", pairs)
        descend(
            weights.values(),
            lambda rows: dialogues.losses([examples[k] for k in rows]).mean(),
            len(examples),
            epochs=epochs,
            batch_size=8,
            rate=1e-3,
            seed=seed,
            warm_up=0.1,
        )
        with replace_atomically(path) as file:
            file.write(save(weights))
    model.load_state_dict(load_file(path), strict=False)
    return model


def has_bfloat16() -> bool:
    """In hardware, where it makes products three times faster. Without, it is far slower."""
    features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def mixed_precision() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(), cache_enabled=False)
