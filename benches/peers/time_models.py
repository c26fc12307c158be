"""Published architectures at their real size, with random weights, in PyTorch. This file is their definition."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from timing import Step, arguments, report
from torch import Tensor, nn

# Multiplies every size. The test of our own workloads makes it small.
SCALE = 1.0
HEADS, KEY_HEADS = 9, 3


def scaled(size: int) -> int:
    return max(1, round(size * SCALE))


class Llama:
    """SmolLM2-135M, with frozen weights of `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.head, hidden = scaled(64), scaled(1536)
        width, keys = HEADS * self.head, KEY_HEADS * self.head
        shapes = {"q": (width, width), "k": (keys, width), "v": (keys, width), "o": (width, width)}
        shapes |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        self.layers = [
            {name: (torch.randn(*shape) * 0.02).to(dtype) for name, shape in shapes.items()} for _ in range(scaled(30))
        ]
        self.table, self.gain = (torch.randn(scaled(49152), width) * 0.02).to(dtype), torch.ones(width, dtype=dtype)
        self.lora: dict[tuple[int, str], tuple[Tensor, Tensor]] = {}
        angles = torch.arange(256.0)[:, None] * 1e5 ** (-torch.arange(0, self.head, 2) / self.head).repeat(2)
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def project(self, x: Tensor, layer: int, name: str) -> Tensor:
        y = F.linear(x, self.layers[layer][name])
        if factors := self.lora.get((layer, name)):
            y = y + F.linear(F.linear(x.float(), factors[0]), factors[1]).to(y.dtype)
        return y

    def norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.gain.shape, self.gain, 1e-5)

    def logits(self, tokens: Tensor, start: int = 0, cache: Tensor | None = None) -> Tensor:
        x, end, half = self.table[tokens], start + tokens.shape[1], self.head // 2
        cos, sin = self.cos[start:end], self.sin[start:end]
        for layer in range(len(self.layers)):
            h = self.norm(x)
            q, k, v = (self.project(h, layer, name).unflatten(2, (-1, self.head)).transpose(1, 2) for name in "qkv")
            q, k = (t * cos + torch.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (q, k))
            if cache is not None:
                cache[layer, 0, :, :, start:end], cache[layer, 1, :, :, start:end] = k, v
                k, v = cache[layer, :, :, :, :end]
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=cache is None, enable_gqa=True)
            x = x + self.project(mixed.transpose(1, 2).flatten(2), layer, "o")
            h = self.norm(x)
            x = x + self.project(F.silu(self.project(h, layer, "gate")) * self.project(h, layer, "up"), layer, "down")
        return F.linear(self.norm(x), self.table)


def training(loss: Callable[[], Tensor], parameters: Iterable[Tensor]) -> Step:
    update = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    def step() -> None:
        update.zero_grad()
        loss().backward()
        update.step()

    return step


def decode(dtype: torch.dtype = torch.float32) -> Step:
    model = Llama(dtype)
    token = torch.randint(len(model.table), (1, 1))
    cache = torch.randn(len(model.layers), 2, 1, KEY_HEADS, scaled(256), model.head).to(dtype)

    @torch.inference_mode()
    def step() -> tuple[Tensor, Tensor]:
        logits = model.logits(token, scaled(128), cache)
        return logits, logits.argmax(-1)

    return step


def lora(dtype: torch.dtype = torch.float32) -> Step:
    """Queries and values get trainable f32 factors of rank 8."""
    model = Llama(dtype)
    for layer, weights in enumerate(model.layers):
        for name in "qv":
            outputs, inputs = weights[name].shape
            model.lora[layer, name] = nn.Parameter(torch.randn(8, inputs) * 0.02), nn.Parameter(torch.zeros(outputs, 8))
    text = torch.randint(len(model.table), (1, scaled(256) + 1))
    factors = [factor for pair in model.lora.values() for factor in pair]
    return training(lambda: F.cross_entropy(model.logits(text[:, :-1])[0].float(), text[0, 1:]), factors)


def normed(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = normed(inputs, outputs, 3, outputs // inputs), normed(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if inputs == outputs else normed(inputs, outputs, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def resnet(dtype: torch.dtype = torch.float32) -> Step:
    """ResNet-18. Its weights are f32, and for bf16 the forward pass is under autocast."""
    widths = [scaled(width) for width in (64, 64, 64, 128, 128, 256, 256, 512, 512)]
    stem = [normed(3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)]
    net = nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head).to(memory_format=torch.channels_last)
    x = torch.randn(scaled(16), 3, scaled(224), scaled(224)).to(memory_format=torch.channels_last)
    y = torch.randint(1000, (scaled(16),))

    @torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)
    def loss() -> Tensor:
        return F.cross_entropy(net(x), y)

    return training(loss, net.parameters())


def decode_bf16() -> Step:
    return decode(torch.bfloat16)


def lora_bf16() -> Step:
    return lora(torch.bfloat16)


def resnet_bf16() -> Step:
    return resnet(torch.bfloat16)


WORKLOADS: list[Callable[[], Step]] = [decode, lora, resnet, decode_bf16, lora_bf16, resnet_bf16]

if __name__ == "__main__":
    torch.manual_seed(0)
    report("pytorch", WORKLOADS, arguments())
