"""Write tiny random checkpoints of the real model classes, in their published directory layouts."""

import json
import string
import zlib
from itertools import product

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from blenderobj_eval.storage import atomic_io, json_io

_QWEN_SPECIAL_TOKEN_NAMES = [
    "im_start",
    "im_end",
    "vision_start",
    "vision_end",
    "image_pad",
    "video_pad",
]
_QWEN_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _create_character_tokenizer(special_tokens):
    """Return a tokenizer with one token for each of `special_tokens` and each printable character."""
    tokens = [*special_tokens, *string.printable, *"é’"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(special_tokens)
    return tokenizer


def write_backbone_checkpoint(path, backbone):
    """Write random full-size weights for `backbone` ("alex" or "vgg") to `path`, and return it."""
    import torchvision

    torch.manual_seed(0)
    network = torchvision.models.get_model({"alex": "alexnet", "vgg": "vgg16"}[backbone])
    torch.save(network.features.state_dict(prefix="features."), path)
    return path


def write_dino_checkpoint(directory, hidden_size=32, num_hidden_layers=2, num_attention_heads=2):
    """Write a DINOv2 model with random weights to `directory`, and return `directory`."""
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=hidden_size,
        num_hidden_layers=num_hidden_layers,
        num_attention_heads=num_attention_heads,
        image_size=518,
        patch_size=14,
    )
    transformers.Dinov2Model(config).save_pretrained(directory)
    return directory


def write_diffusers_wan_checkpoint(directory):
    """Write a tiny Wan VAE, tokenizer and text encoder to `directory`, and return `directory`.

    The files use the directory layout of diffusers.
    """
    from diffusers import AutoencoderKLWan

    torch.manual_seed(0)
    AutoencoderKLWan(
        base_dim=3, z_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1,
        temperal_downsample=[False, True, True],
    ).save_pretrained(directory / "vae")  # fmt: skip
    tokenizer = _create_character_tokenizer(["<pad>", "</s>", "<unk>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    ).save_pretrained(directory / "tokenizer")
    config = transformers.UMT5Config(
        vocab_size=128, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2
    )
    transformers.UMT5EncoderModel(config).save_pretrained(directory / "text_encoder")
    # As in the published model, the config disables tying, but the embedding is stored once.
    config_path = directory / "text_encoder/config.json"
    config_path.write_text(
        json.dumps(json.loads(config_path.read_text()) | {"tie_word_embeddings": False})
    )
    return directory


def write_image_vae_checkpoint(directory):
    """Write a tiny image VAE with a stride of 4 pixels to `directory`, and return `directory`."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[4, 4, 4],
        norm_num_groups=1,
    ).save_pretrained(directory)
    return directory


def _create_random_tensor(name, shape):
    """Return a random tensor of `shape`, seeded by `name` and independent of the torch version."""
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    is_gain = "norm" in name or "gamma" in name
    std = np.prod(shape[1:]) ** -0.5
    return torch.tensor(rng.uniform(0.5, 1.5, shape) if is_gain else rng.normal(0, std, shape))


def _create_original_vae_state_dict():
    """Return the state dict of a VAE with few channels, keyed by Wan's original parameter names.

    diffusers only converts Wan names to diffusers names. The inverse mapping is built by converting
    every candidate Wan name.
    """
    from diffusers import AutoencoderKLWan
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    block_layer_names = ["shortcut", "resample.1", "time_conv", "norm", "to_qkv", "proj"]
    block_layer_names += [f"residual.{index}" for index in (0, 2, 3, 6)]
    layer_name_parts = product(["downsamples", "middle", "upsamples"], range(15), block_layer_names)
    layer_names = [
        "conv1",
        "head.0",
        "head.2",
        *(".".join(map(str, name_parts)) for name_parts in layer_name_parts),
    ]
    module_names = ["conv1", "conv2", *map(".".join, product(["encoder", "decoder"], layer_names))]
    candidate_names = map(".".join, product(module_names, ["weight", "bias", "gamma"]))
    wan_name_by_diffusers_name = convert_wan_vae_to_diffusers(
        {name: name for name in candidate_names}
    )
    return {
        wan_name_by_diffusers_name[name]: _create_random_tensor(
            wan_name_by_diffusers_name[name], tensor.shape
        ).float()
        for name, tensor in AutoencoderKLWan(base_dim=2).state_dict().items()
    }


def _create_original_umt5_state_dict():
    """Return the bfloat16 state dict of a two-block umT5 encoder, under Wan's parameter names."""
    block_shapes = {
        "norm1": (16,), "attn.q": (12, 16), "attn.k": (12, 16), "attn.v": (12, 16),
        "attn.o": (16, 12), "pos_embedding.embedding": (32, 3), "norm2": (16,),
        "ffn.gate.0": (24, 16), "ffn.fc1": (24, 16), "ffn.fc2": (16, 24),
    }  # fmt: skip
    shapes_by_layer_name = {"token_embedding": (64, 16), "norm": (16,)}
    for block_index in (0, 1):
        shapes_by_layer_name |= {
            f"blocks.{block_index}.{name}": shape for name, shape in block_shapes.items()
        }
    return {
        f"{name}.weight": _create_random_tensor(name, shape).bfloat16()
        for name, shape in shapes_by_layer_name.items()
    }


def write_original_wan_checkpoint(directory):
    """Write a tiny Wan checkpoint in the original .pth layout to `directory`, and return it.

    As in umT5, the token <s> has id 2 and the token <unk> has id 3.
    """
    pieces = ["<pad>", "</s>", "<s>", "<unk>", "▁", ".", *string.ascii_letters]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    atomic_io.write_bytes(directory / "google/umt5-xxl/tokenizer.json", tokenizer.to_str().encode())
    config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}
    json_io.write_json(directory / "google/umt5-xxl/tokenizer_config.json", config)
    torch.save(_create_original_vae_state_dict(), directory / "Wan2.1_VAE.pth")
    torch.save(_create_original_umt5_state_dict(), directory / "models_t5_umt5-xxl-enc-bf16.pth")
    return directory


def write_qwen_checkpoint(directory):
    """Write a tiny random Qwen3-VL checkpoint to `directory`, and return `directory`.

    The checkpoint uses the real processor and tokenizer classes, with a byte-level vocabulary.
    """
    torch.manual_seed(0)
    special_tokens = [f"<|{name}|>" for name in ("endoftext", *_QWEN_SPECIAL_TOKEN_NAMES)]
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special_tokens]
    json_io.write_json(directory / "vocab.json", {token: i for i, token in enumerate(vocabulary)})
    atomic_io.write_bytes(directory / "merges.txt", b"#version: 0.2\n")
    token_ids = {name: vocabulary.index(f"<|{name}|>") for name in _QWEN_SPECIAL_TOKEN_NAMES}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16),
        tokenizer=transformers.Qwen2TokenizerFast.from_pretrained(
            directory, additional_special_tokens=special_tokens
        ),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        chat_template=_QWEN_CHAT_TEMPLATE,
    ).save_pretrained(directory)
    config = transformers.Qwen3VLConfig(
        text_config={
            "vocab_size": len(vocabulary), "hidden_size": 32, "intermediate_size": 32,
            "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
            "head_dim": 16, "initializer_range": 0.5,
            "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]},
        },
        vision_config={
            "depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2,
            "out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0],
            "initializer_range": 0.5,
        },
        image_token_id=token_ids["image_pad"], video_token_id=token_ids["video_pad"],
        vision_start_token_id=token_ids["vision_start"], vision_end_token_id=token_ids["vision_end"],
    )  # fmt: skip
    model = transformers.Qwen3VLForConditionalGeneration(config)
    model.generation_config.do_sample = True  # The captioner must override this published default.
    model.save_pretrained(directory)
    return directory
