"""Pure forward functions, and Hugging Face checkpoints in and out."""

from plait.models.adapters import Adapters, Lora
from plait.models.chat import Chat
from plait.models.checkpoint import check_params, describe, load, load_params, paired, save
from plait.models.config import Config
from plait.models.decoder import Model, Sequences
from plait.models.files import weight_files
from plait.models.params import Params, check_mesh, specs, tensor_splits
from plait.models.text import Prompt, Tokenizer

__all__ = [
    "Adapters",
    "Chat",
    "Config",
    "Lora",
    "Model",
    "Params",
    "Prompt",
    "Sequences",
    "Tokenizer",
    "check_mesh",
    "check_params",
    "describe",
    "load",
    "load_params",
    "paired",
    "save",
    "specs",
    "tensor_splits",
    "weight_files",
]
