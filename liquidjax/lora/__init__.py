"""Low-rank adapters on any pytree of weights."""

from liquidjax.lora.adapter import Factors, init
from liquidjax.lora.merging import affine, apply, merge, unmerge
from liquidjax.lora.peft.file_merge import merge_safetensors
from liquidjax.lora.peft.layout import export_peft, read_peft
from liquidjax.lora.record import capture, fingerprint, load, restore, save
from liquidjax.lora.spectrum import analyse, combine

__all__ = [
    "Factors",
    "affine",
    "analyse",
    "apply",
    "capture",
    "combine",
    "export_peft",
    "fingerprint",
    "init",
    "load",
    "merge",
    "merge_safetensors",
    "read_peft",
    "restore",
    "save",
    "unmerge",
]
