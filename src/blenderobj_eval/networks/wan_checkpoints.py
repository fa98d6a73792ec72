"""Load Wan's original .pth files into the model classes of diffusers and transformers.

This module imports torch: use it only in a worker.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..errors import UnavailableError
from ..formatting import format_list
from .weights import read_tensors

StateDict = dict[str, torch.Tensor]

# Both tables map umT5 parameter names from Wan's checkpoint to the transformers library.
_TOP_LEVEL_PARAMETER_NAME_BY_WAN_NAME = {
    "token_embedding.weight": "shared.weight",
    "norm.weight": "encoder.final_layer_norm.weight",
}
_LAYER_NAME_BY_WAN_NAME = {
    "norm1": "0.layer_norm",
    "attn.q": "0.SelfAttention.q",
    "attn.k": "0.SelfAttention.k",
    "attn.v": "0.SelfAttention.v",
    "attn.o": "0.SelfAttention.o",
    "pos_embedding.embedding": "0.SelfAttention.relative_attention_bias",
    "norm2": "1.layer_norm",
    "ffn.gate.0": "1.DenseReluDense.wi_0",
    "ffn.fc1": "1.DenseReluDense.wi_1",
    "ffn.fc2": "1.DenseReluDense.wo",
}


@contextmanager
def _open_checkpoint(path: Path, network_name: str, dtype: torch.dtype) -> Iterator[StateDict]:
    """Yield the tensors of `path` in `dtype`.

    A KeyError or ValueError in the block, from a missing or mismatched tensor, is converted to a
    one-line UnavailableError.
    """
    fix_suggestion = "download the file again from Wan-AI/Wan2.1-T2V-1.3B"
    state_dict = {
        name: tensor.to(dtype) for name, tensor in read_tensors(path, fix_suggestion).items()
    }
    try:
        yield state_dict
    except (KeyError, ValueError) as error:
        cause = f"missing tensor {error.args[0]}" if isinstance(error, KeyError) else error
        raise UnavailableError(
            f"{path}: is not {network_name} ({cause}); {fix_suggestion}"
        ) from None


def _assign_weights(model: Any, state_dict: StateDict) -> Any:
    """Assign `state_dict` to `model`, which is on the meta device, and return it in eval mode.

    Raises:
        ValueError: The names or shapes in `state_dict` are not exactly those of `model`.
    """
    expected_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    actual_shapes = {name: tensor.shape for name, tensor in state_dict.items()}
    mismatches = []
    for name in sorted(expected_shapes | actual_shapes):
        if name not in actual_shapes:
            mismatches.append(f"tensor {name} is missing")
        elif name not in expected_shapes:
            mismatches.append(f"tensor {name} is unexpected")
        elif actual_shapes[name] != expected_shapes[name]:
            mismatches.append(
                f"tensor {name} has shape {tuple(actual_shapes[name])} "
                f"instead of {tuple(expected_shapes[name])}"
            )
    if mismatches:
        raise ValueError(format_list(mismatches, 2))
    model.load_state_dict(state_dict, assign=True)
    return model.eval()


def read_vae(path: Path, dtype: torch.dtype) -> Any:
    """Return the VAE in `path` as an `AutoencoderKLWan`.

    The defaults of `AutoencoderKLWan` are Wan 2.1's configuration, including the mean and the
    standard deviation of the latents, which the file does not store.
    """
    from diffusers import AutoencoderKLWan
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    with _open_checkpoint(path, "the VAE of Wan 2.1", dtype) as state_dict:
        with torch.device("meta"):
            model = AutoencoderKLWan(base_dim=len(state_dict["encoder.conv1.weight"]))
        return _assign_weights(model, convert_wan_vae_to_diffusers(state_dict))


def _convert_umt5_parameter_name(wan_name: str) -> str:
    """Convert the parameter name `wan_name` from Wan's checkpoint to the name in transformers.

    An unknown name is returned unchanged.
    """
    match = re.fullmatch(r"blocks\.(?P<index>\d+)\.(?P<layer>.+)\.weight", wan_name)
    if match and match["layer"] in _LAYER_NAME_BY_WAN_NAME:
        return (
            f"encoder.block.{match['index']}.layer.{_LAYER_NAME_BY_WAN_NAME[match['layer']]}.weight"
        )
    return _TOP_LEVEL_PARAMETER_NAME_BY_WAN_NAME.get(wan_name, wan_name)


def read_umt5(path: Path, dtype: torch.dtype) -> Any:
    """Return the text encoder in `path` as a `UMT5EncoderModel`.

    The file stores no configuration, so the `UMT5Config` is inferred from the tensor shapes.
    """
    from transformers import UMT5Config, UMT5EncoderModel

    with _open_checkpoint(path, "Wan's umT5 encoder", dtype) as state_dict:
        embedding = state_dict["token_embedding.weight"]
        vocabulary_size, hidden_size = embedding.shape
        bucket_count, head_count = state_dict["blocks.0.pos_embedding.embedding.weight"].shape
        config = UMT5Config(
            vocab_size=vocabulary_size,
            d_model=hidden_size,
            d_kv=len(state_dict["blocks.0.attn.q.weight"]) // head_count,
            d_ff=len(state_dict["blocks.0.ffn.fc1.weight"]),
            num_layers=sum(name.endswith(".norm1.weight") for name in state_dict),
            num_heads=head_count,
            relative_attention_num_buckets=bucket_count,
        )
        with torch.device("meta"):
            model = UMT5EncoderModel(config)
        converted_state_dict = {
            _convert_umt5_parameter_name(name): tensor for name, tensor in state_dict.items()
        }
        converted_state_dict["encoder.embed_tokens.weight"] = embedding
        model = _assign_weights(model, converted_state_dict)
    model.set_input_embeddings(model.shared)  # A tied embedding is copied to a GPU only once.
    return model
