"""Tiny random models of today's architectures, saved as their publishers save them."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

WINDOW = 96  # so that short prompts lie within it, and long ones beyond
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<s>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
_TEXT = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_TEXT |= {"vocab_size": 264, "max_position_embeddings": 2048}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
# As deep as the text model and heavier, so that it could be taken for it.
_VISION = _SIZES | {"intermediate_size": 256, "num_attention_heads": 2}
_VISION |= {"image_size": 28, "patch_size": 14}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

ARCHITECTURES = {
    "llama": _TEXT,
    "qwen3": _TEXT,
    "qwen3_moe": _TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": _TEXT | _SLIDING | _EXPERTS | {"max_position_embeddings": 131072},
    "gemma3": {
        "text_config": _TEXT | _SLIDING,
        "vision_config": _VISION,
        "mm_tokens_per_image": 4,
        "boi_token_index": 261,
        "eoi_token_index": 262,
        "image_token_index": 263,
    },
    "gemma4_text": _TEXT
    | {"num_hidden_layers": 6, "num_kv_shared_layers": 4, "global_head_dim": 16}
    | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 3}
    | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 264},
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 16},
        "image_token_index": 263,
    },
    "qwen3_5": {
        "text_config": _TEXT
        | {"head_dim": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16},
    },
    "lfm2": _TEXT | {"full_attn_idxs": [1, 3]},
    "llama4": {
        "text_config": _TEXT
        | _EXPERTS
        | {"intermediate_size_mlp": 48, "attention_chunk_size": WINDOW, "floor_scale": WINDOW},
        "vision_config": _VISION | {"vision_output_dim": 32, "projector_input_dim": 32},
        "image_token_index": 263,
    },
}


def save_tiny(kind, tokenizer, folder):
    """`tokenizer` has a token per byte. It is saved with a chat template."""
    config = AutoConfig.for_model(kind, **copy.deepcopy(ARCHITECTURES[kind]))
    is_wrapped = "text_config" in ARCHITECTURES[kind]
    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM).from_config(
        config
    )
    for weight in model.parameters():
        if weight.ndim > 1:  # large enough for context and position to matter
            torch.nn.init.normal_(weight, std=0.3)
    # Settings as checkpoints ship them, only stronger. None may show in any method.
    model.generation_config.update(
        do_sample=True, top_k=2, repetition_penalty=5.0, suppress_tokens=[*range(1, 200, 2)]
    )
    model.save_pretrained(folder)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer
