"""Builds Depth-Anything and MobileSAM, cut down and seeded, and saves them as people have them."""

import gguf
import numpy as np
import torch
from kornia.models.sam import Sam
from kornia.models.sam.architecture.mask_decoder import MaskDecoder
from kornia.models.sam.architecture.prompt_encoder import PromptEncoder
from kornia.models.sam.architecture.transformer import TwoWayTransformer
from kornia.models.tiny_vit import TinyViT
from safetensors.numpy import load_file
from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, DPTImageProcessorPil

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def reseed(network):
    """Draws every tensor anew, at scales that keep activations near 1: fresh ones hide mistakes."""
    torch.manual_seed(0)
    for name, tensor in network.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim == 1:
            tensor.uniform_(
                *((0.5, 1.5) if name.endswith(("weight", "running_var", "lambda1")) else (-0.3, 0.3))
            )
        elif name.endswith("weight") and len(tensor) > 1 and "mask_tokens" not in name:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        else:
            tensor.normal_()
    return network.eval()


@torch.no_grad()
def standardise(network, layer, example):
    """Gives the layer's outputs a mean and a deviation of 1, or the next activation may flatten them."""
    seen = []
    with layer.register_forward_hook(lambda _layer, _inputs, output: seen.append(output)):
        network(example)
    layer.weight /= seen[0].std()
    layer.bias.sub_(seen[0].mean()).div_(seen[0].std()).add_(1)


def depth_processor(size):
    """Returns the image processor of the published preprocessor_config.json, at another size than 518."""
    square = {"height": size, "width": size}
    return DPTImageProcessorPil(size=square, keep_aspect_ratio=True, ensure_multiple_of=14, **IMAGENET)


def save_depth_anything(folder, size=56, backbone_changes=(), **changes):
    backbone = {"model_type": "dinov2", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 5}
    backbone |= {
        "image_size": 56,
        "patch_size": 14,
        "out_indices": [1, 2, 4, 5],
        "reshape_hidden_states": False,
    }
    backbone |= dict(backbone_changes)
    sizes = {"neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8, "head_hidden_size": 8}
    config = DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=backbone["hidden_size"], **sizes | changes
    )
    network, processor = reseed(DepthAnythingForDepthEstimation(config)), depth_processor(size)
    standardise(network, network.head.conv3, torch.randn(1, 3, 56, 56))
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return network, processor


def small_sam(size):
    encoder = TinyViT(
        size,
        num_classes=3,
        embed_dims=[8, 16, 16, 16],
        depths=[1, 1, 2, 1],
        num_heads=[1, 2, 2, 2],
        window_sizes=[7, 7, 4, 7],
        mobile_sam=True,
    )
    width, norm = 32, type(encoder.neck[1])
    convs = torch.nn.Conv2d(16, width, 1, bias=False), torch.nn.Conv2d(width, width, 3, 1, 1, bias=False)
    encoder.neck = torch.nn.Sequential(convs[0], norm(width), convs[1], norm(width))
    prompts = PromptEncoder(width, (size // 16,) * 2, (size, size), mask_in_chans=16)
    transformer = TwoWayTransformer(depth=2, embedding_dim=width, num_heads=8, mlp_dim=width)
    decoder = MaskDecoder(transformer_dim=width, transformer=transformer, iou_head_hidden_dim=width)
    return reseed(Sam(encoder, prompts, decoder))


def channels_last(kernel):
    return kernel.transpose(2, 3, 1, 0) if kernel.shape[1] == 1 else kernel.transpose(0, 2, 3, 1)


def write_gguf(path, architecture, layout, tensors, dtype, keys=()):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tensor_data_layout(layout)
    for key, value in dict(keys).items():
        (writer.add_array if isinstance(value, list) else writer.add_int32)(key, value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor, dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def depth_anything_gguf(folder, path, layout, dtype):
    """Converts a saved Depth-Anything to GGUF as vision.cpp's converter does. So does `sam_gguf`."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        is_transposed = ".0.resize." in name or ".1.resize." in name
        always = "projection" in name and "fusion" not in name
        if tensor.ndim == 4 and not is_transposed and (always or layout == "cwhn"):
            tensors[name] = channels_last(tensor)
    keys = {"dino.n_heads": 2, "depthanything.image_size": 518, "depthanything.feature_layers": [0, 1, 3, 4]}
    return write_gguf(path, "depthanything", layout, tensors, dtype, keys)


def sam_gguf(network, path, layout, dtype):
    tensors = {name: tensor for name, tensor in network.state_dict().items() if ".bn." not in name}
    for name, module in network.named_modules():
        if hasattr(module, "bn"):
            fused = torch.nn.utils.fuse_conv_bn_eval(module.c, module.bn)
            tensors |= {f"{name}.c.weight": fused.weight, f"{name}.c.bias": fused.bias}
        if hasattr(module, "attention_biases"):
            biases = tensors.pop(f"{name}.attention_biases")
            tensors[f"{name}.attention_biases_indexed"] = biases[:, module.attention_bias_idxs]
    tensors["mask_decoder.dense_positional_embedding"] = network.prompt_encoder.get_dense_pe()[0].permute(
        1, 2, 0
    )

    short = {"image_encoder": "enc", "mask_decoder": "dec", "image_to_token": "i2t", "token_to_image": "t2i"}
    stored = {}
    for name, tensor in tensors.items():
        array = tensor.detach().numpy()
        if (
            array.ndim == 4
            and name.startswith("image_encoder")
            and (layout == "cwhn" or "local_conv" in name)
        ):
            array = channels_last(array)
        for long in short:
            name = name.replace(long, short[long])
        stored[name] = array
    return write_gguf(path, "mobile-sam", layout, stored, dtype)
