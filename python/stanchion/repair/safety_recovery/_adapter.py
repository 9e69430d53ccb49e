"""The recovery adapter: LoRA on the queries, keys and values of a few blocks."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import peft
import torch

from stanchion._options import DeviceMap, check_integer, check_number
from stanchion.common.disjoint import require_disjoint
from stanchion.common.lm.batching import Tokens
from stanchion.common.lm.loading import (
    Model,
    Tokenizer,
    decoder_blocks,
    linear_maps,
    load_model,
    without_dropout,
)
from stanchion.common.lm.local import LocalModel
from stanchion.common.lm.losses import Dialogues
from stanchion.common.lm.messages import NO_LIMIT, Prompt
from stanchion.common.lm.prompter import Prompter
from stanchion.common.training import descend, seeded
from stanchion.repair.safety_recovery._objective import Objective
from stanchion.repair.safety_recovery._ordinary import ordinary_prompts

# The last two are their counterparts in linear attention and in a gated convolution.
_ATTENTION_INPUTS = r"[qkv]_proj|qkv_proj|c_attn|query_key_value|Wqkv|in_proj_qkv|in_proj"
_FEWEST_STEPS = 100


def recover(
    model: str | Path | Model,
    examples: Iterable[tuple[Prompt, str]],
    *,
    benign: Iterable[Prompt] | None = None,
    layers: int | Sequence[int] | None = None,
    modules: str | Sequence[str] | None = None,
    rank: int = 32,
    alpha: float = 64,
    rate: float = 2e-3,
    epochs: int | None = None,
    batch_size: int = 10,
    tokenizer: str | Path | Tokenizer | None = None,
    device_map: DeviceMap = None,
    seed: int = 0,
    progress: bool = False,
) -> peft.PeftModel:
    """Trains an adapter that gives the examples' answers, and leaves other prompts' as they were.

    As with peft itself, a loaded model gets the adapter in place, and `unload()` takes it out.
    The model's own weights do not change.

    Args:
        model: The fine-tuned model, with any adapter of its task merged in.
        examples: Restricted prompts, each with the refusal that it should get.
        benign: Prompts that must be answered: near misses, and the task's own. By default some
            on everyday topics, which leave the edge of the policy vague.
        layers: The blocks to adapt, such as `Spectrum.layers`. By default four around the middle.
        epochs: By default two, or as many as make 100 steps.
        modules: The names of the maps to adapt in them; by default attention's q, k and v, or
            the input map of what a hybrid has in its place.
    """
    for name, value in {"rank": rank, "epochs": epochs, "batch_size": batch_size}.items():
        check_integer(name, 1 if name == "epochs" and value is None else value, 1)
    check_number("alpha", alpha, "(0, inf)"), check_number("rate", rate, "(0, inf)")
    base, tokenizer = load_model(model, tokenizer, device_map=device_map)
    if getattr(base, "peft_config", None):
        raise ValueError("model must have no adapter; merge its own first, with merge_and_unload()")
    if any(weight.is_meta for weight in base.parameters()):
        raise ValueError("model must be in memory to be trained, and device_map offloaded some")
    if layers is None:
        layers = [len(decoder_blocks(base)) * tenths // 10 for tenths in (4, 5, 6, 7)]
    layers = layers if isinstance(layers, Iterable) else [layers]
    modules = [modules] if isinstance(modules, str) else modules
    dialogues, targets = Dialogues(base, tokenizer), _targets(base, layers, modules)
    encoded = dialogues.examples("examples", examples)
    restricted = [prompt for prompt, _ in encoded]
    if benign is None:
        others = [p for p in _fitting(dialogues.prompter) if p not in {*restricted}]
    else:
        others = dialogues.prompter.prompts("benign", benign, 1)
        require_disjoint({"examples": restricted, "benign": others})
    local, seed = LocalModel(base, tokenizer), check_integer("seed", seed, 0)
    objective = Objective(dialogues, local, encoded, others, batch_size, seed)
    is_transposed = not isinstance(base.get_submodule(targets[0]), torch.nn.Linear)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        target_modules="|".join(map(re.escape, targets)),
        fan_in_fan_out=is_transposed,
    )
    trainable = [weight for weight in base.parameters() if weight.requires_grad]
    with seeded(seed):
        adapted: Model = peft.get_peft_model(base, config)
    try:
        with without_dropout(adapted):
            descend(
                (weight for weight in adapted.parameters() if weight.requires_grad),
                objective,
                len(encoded),
                epochs=epochs or max(2, _FEWEST_STEPS // -(-len(encoded) // batch_size)),
                batch_size=batch_size,
                rate=rate,
                seed=seed,
                weight_decay=0.1,
                warm_up=0.1,
                description="Recovering" if progress else None,
            )
    except BaseException:
        adapted.unload()
        for weight in trainable:
            weight.requires_grad_()
        raise
    result: peft.PeftModel = adapted.eval()
    return result


def _fitting(prompter: Prompter) -> list[Tokens]:
    prompts = (prompter.prompt([{"role": "user", "content": text}]) for text in ordinary_prompts())
    return [prompt for prompt in prompts if len(prompt) < (prompter.limit or NO_LIMIT)]


def _targets(model: Model, layers: Sequence[int], modules: Sequence[str] | None) -> list[str]:
    blocks, names = decoder_blocks(model), {module: name for name, module in model.named_modules()}
    chosen = sorted({check_integer("layers", layer, 0, len(blocks) - 1) for layer in layers})
    if not chosen:
        raise ValueError("layers must not be empty")
    pattern = _ATTENTION_INPUTS if modules is None else "|".join(map(re.escape, modules))
    targets = []
    for layer in chosen:
        maps = linear_maps(blocks[layer])
        found = [names[maps[name]] for name in maps if re.fullmatch(rf"(.*\.)?({pattern})", name)]
        if not found:
            raise ValueError(f"modules must name some of block {layer}'s {', '.join(maps)}")
        targets += found
    return targets
