"""Workloads whose sizes divide by nothing, to keep the schedules honest.

compare.py --file benchmarks/awkward.py
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import Apply, Workload, adamw, classify, next_token_loss, sgd


def train_denoiser() -> Workload:
    sizes = [1001, 333, 77, 333]
    layers = [
        layer
        for inputs, outputs in zip(sizes, sizes[1:], strict=False)
        for layer in (nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.SiLU())
    ]
    net = nn.Sequential(*layers, nn.Linear(333, 1001))
    return Workload(
        Apply(net, lambda net, x: F.mse_loss(net(x), x)), lambda: (torch.randn(97, 1001),), adamw
    )


def train_vit() -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        hidden_size=200, num_hidden_layers=3, num_attention_heads=5, intermediate_size=550,
        image_size=84, patch_size=12, num_labels=37,
    )  # fmt: skip
    return Workload(
        Apply(ViTForImageClassification(config), lambda net, x, y: net(x, labels=y).loss),
        lambda: (torch.randn(11, 3, 84, 84), torch.randint(37, (11,))),
        adamw,
    )


def train_qwen() -> Workload:
    from transformers import Qwen2Config, Qwen2ForCausalLM

    config = Qwen2Config(
        vocab_size=5003, hidden_size=216, intermediate_size=590, num_hidden_layers=3,
        num_attention_heads=6, num_key_value_heads=2, tie_word_embeddings=True,
    )  # fmt: skip
    return Workload(
        Apply(Qwen2ForCausalLM(config), next_token_loss),
        lambda: (torch.randint(5003, (3, 101)),),
        adamw,
    )


def separable(inputs: int, outputs: int, stride: int) -> nn.Module:
    wide = 3 * inputs
    return nn.Sequential(
        *(nn.Conv2d(inputs, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.Hardswish()),
        nn.Conv2d(wide, wide, 3, stride, 1, groups=wide, bias=False),
        *(nn.BatchNorm2d(wide), nn.Hardswish()),
        *(nn.Conv2d(wide, outputs, 1, bias=False), nn.BatchNorm2d(outputs)),
    )


def mobile_net() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 20, 3, 2, 1), nn.BatchNorm2d(20), nn.Hardswish()),
        *(separable(20, 28, 2), separable(28, 28, 1), separable(28, 52, 2), separable(52, 52, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(52, 13)),
    )


def train_mobile() -> Workload:
    return Workload(
        Apply(mobile_net(), classify),
        lambda: (torch.randn(9, 3, 75, 75), torch.randint(13, (9,))),
        sgd,
    )


def infer_mobile() -> Workload:
    return Workload(
        Apply(mobile_net(), lambda net, x: net(x)), lambda: (torch.randn(3, 3, 201, 201),)
    )


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()
            )

        self.down, self.middle = block(3, width), block(width, 2 * width)
        self.grow = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.up, self.head = block(2 * width, width), nn.Conv2d(width, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        low = self.grow(self.middle(F.max_pool2d(skip, 2)))
        return self.head(self.up(torch.cat([skip, low], 1)))


def train_unet() -> Workload:
    return Workload(
        Apply(UNet(36), lambda net, x: F.mse_loss(net(x), x)),
        lambda: (torch.randn(5, 3, 46, 58),),
        adamw,
    )


def infer_one_token() -> Workload:
    """Products with a single row, which only memory limits."""
    layers = [
        layer
        for _ in range(6)
        for layer in (nn.LayerNorm(700), nn.Linear(700, 1900), nn.GELU(), nn.Linear(1900, 700))
    ]
    return Workload(
        Apply(nn.Sequential(*layers), lambda net, x: net(x)), lambda: (torch.randn(1, 700),)
    )


def infer_roberta() -> Workload:
    from transformers import RobertaConfig, RobertaModel

    config = RobertaConfig(
        vocab_size=9001, hidden_size=312, num_hidden_layers=4, num_attention_heads=12,
        intermediate_size=1200,
    )  # fmt: skip
    return Workload(
        Apply(RobertaModel(config), lambda net, ids: net(input_ids=ids).last_hidden_state),
        lambda: (torch.randint(2, 9001, (3, 77)),),
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    workload.__name__: workload
    for workload in (
        train_denoiser,
        train_vit,
        train_qwen,
        train_mobile,
        train_unet,
        infer_mobile,
        infer_one_token,
        infer_roberta,
    )
}
