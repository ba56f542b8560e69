"""A model as it is published: one safetensors file, or a folder of shards with an index."""

import dataclasses
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from liquidjax.errors import DataError
from liquidjax.lora.paths import listing
from liquidjax.lora.peft import tensor_file
from liquidjax.lora.peft.config import CONFIG_FILE, WEIGHTS_FILE
from liquidjax.lora.peft.tensor_file import Tensor, TensorFile, read_json

_INDEX = ".safetensors.index.json"
# Copied beside merged weights, these would be the unmerged ones, and a loader might prefer them.
_OTHER_WEIGHTS = {
    *(".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".npz", ".onnx", ".onnx_data"),
    *(".ot", ".pt", ".pth", ".safetensors", ".tflite"),
}


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """The files of a model that is kept as safetensors.

    Attributes:
        shards: The safetensors files.
        folder: Where they are, unless the model is a lone file.
        index: The index's file name and content, if there is one.
    """

    shards: list[TensorFile]
    folder: Path | None = None
    index: tuple[str, dict[str, Any]] | None = None

    @classmethod
    def open(cls, path: Path) -> "ModelFiles":
        """`path` is a safetensors file, an index of shards, or a folder that holds either."""
        entry = _entry(path) if path.is_dir() else path
        if entry.suffix != ".json":
            return cls([TensorFile.open(entry)], path if path.is_dir() else None)
        index = read_json(entry)
        homes = index.get("weight_map")
        if not (isinstance(homes, dict) and homes and all(map(_is_file_name, homes.values()))):
            raise DataError(
                f"{entry} is not an index of shards: it needs a weight_map that names files in its"
                " own folder."
            )
        shards = [TensorFile.open(entry.parent / name) for name in sorted(set(homes.values()))]
        found = {(name, shard.path.name) for shard in shards for name in shard.tensors}
        if wrong := sorted({name for name, _ in found ^ set(homes.items())}):
            raise DataError(
                f"{entry} and its shards disagree about {listing(wrong)}. Download the model again."
            )
        return cls(shards, entry.parent, (entry.name, index))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for shard in self.shards for name, tensor in shard.tensors.items()}

    def tied_table(self) -> str | None:
        """The embedding that a language head would share, if a config.json beside it can tell."""
        try:
            config = read_json(self.shards[0].path.with_name("config.json"))
        except DataError:
            return None
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        rows = (text.get("vocab_size"),)
        tables = [name for name, tensor in self.tensors.items() if tensor.shape[:-1] == rows]
        return tables[0] if len(tables) == 1 and config.get("tie_word_embeddings", True) else None

    def write(
        self, out: Path, contents: Mapping[str, Iterable[bytes]], added: Mapping[str, Tensor]
    ) -> None:
        """Writes a model of the same layout, with other `contents` for some tensors, and more."""
        last = self.shards[-1]
        if self.folder is not None:
            out.mkdir()
            for file in filter(_is_companion, self.folder.iterdir()):
                shutil.copyfile(file, out / file.name)
        for shard in self.shards:
            tensors = {**shard.tensors, **added} if shard is last else shard.tensors
            path = out if self.folder is None else out / shard.path.name
            tensor_file.write(path, tensors, shard.metadata, contents)
        if self.index is not None:
            name, index = self.index
            extended = _extend(index, added, last.path.name)
            (out / name).write_text(json.dumps(extended, indent=2) + "\n")


def _entry(folder: Path) -> Path:
    """The file that stands for a folder's model."""
    files = [file for file in folder.glob("*.safetensors") if file.name != WEIGHTS_FILE]
    choices = sorted(folder.glob(f"*{_INDEX}")) or sorted(files)
    if not choices:
        raise DataError(f"{folder} holds no model in safetensors. Give a folder or file that does.")
    if len(choices) > 1:
        raise DataError(
            f"{folder} holds {listing(file.name for file in choices)}. Give the one to merge into,"
            " or, if they are shards, restore their index."
        )
    return choices[0]


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def _is_companion(file: Path) -> bool:
    """Whether a file is a config, a tokenizer or the like, which the merged model needs too."""
    is_weights = file.suffix in _OTHER_WEIGHTS or file.name.endswith(".index.json")
    return file.is_file() and not is_weights and file.name != CONFIG_FILE


def _extend(index: dict[str, Any], added: Mapping[str, Tensor], shard: str) -> dict[str, Any]:
    extended = index | {"weight_map": index["weight_map"] | dict.fromkeys(added, shard)}
    if isinstance(totals := index.get("metadata"), dict):
        growth = {
            "total_size": sum(tensor.nbytes for tensor in added.values()),
            "total_parameters": sum(tensor.size for tensor in added.values()),
        }
        counted = [name for name in growth if isinstance(totals.get(name), int)]
        extended["metadata"] = totals | {name: totals[name] + growth[name] for name in counted}
    return extended
