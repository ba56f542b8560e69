"""The names that transformers changes as it loads a model.

A published file keeps a tensor's old name, and PEFT saves an adapter under the name in memory.
"""

import re

# Each rule sees what the rules before it have left.
_RULES = (
    # GPT-NeoX.
    (r"^embed_out\.", "lm_head."),
    # LLaVA, Gemma 3, Qwen2-VL and their like nest the same parts in different wrappers.
    (r"^(model\.|language_model\.)+", ""),
    (r"^vision_tower\.vision_model\.", "vision_tower."),
    # ViT, DeiT, BEiT and their like.
    (r"\bencoder\.layer\.", "layers."),
    (r"\.attention\.attention\.(?=query|key|value)(.)[a-z]+\.", r".attention.\1_proj."),
    (r"\.attention\.output\.dense\.", ".attention.o_proj."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    # The first BERT files.
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)


def common_name(name: str) -> str:
    """A form in which a tensor's name in a file and its name in memory are equal."""
    for pattern, replacement in _RULES:
        name = re.sub(pattern, replacement, name)
    return name
