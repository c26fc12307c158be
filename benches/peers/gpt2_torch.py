"""The twin of `benches/gpt2.rs` in eager PyTorch, with its fused attention and fused AdamW."""

import itertools

import torch
import torch.nn.functional as F
from gpt2_common import HEADS, VOCABULARY, WIDTH, arguments, report, token_ids
from torch import Tensor, nn

ARGS = arguments()
STREAMS = itertools.count()
DEVICE = "cuda" if ARGS.device == "cuda" else "cpu"
torch.set_float32_matmul_precision("high" if ARGS.precision == "tf32" else "highest")


def matrix(rows: int, columns: int) -> nn.Parameter:
    phases = torch.arange(rows * columns, dtype=torch.float64).square() + next(STREAMS)
    return nn.Parameter((phases.sin() * 0.03).float().view(rows, columns))


def dense(outputs: int, inputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    layer.weight, layer.bias = matrix(outputs, inputs), nn.Parameter(torch.zeros(outputs))
    return layer


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = dense(3 * WIDTH, WIDTH), dense(WIDTH, WIDTH)
        self.up, self.down = dense(4 * WIDTH, WIDTH), dense(WIDTH, 4 * WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).view(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


def main() -> None:
    with torch.device(DEVICE):
        tokens, following = (torch.tensor(token_ids(ARGS, shift)) for shift in (0, 1))
        table, positions = matrix(VOCABULARY, WIDTH), matrix(ARGS.length, WIDTH)
        net = nn.Sequential(*(Block() for _ in range(ARGS.layers)), nn.LayerNorm(WIDTH))
    optimizer = torch.optim.AdamW([table, positions, *net.parameters()], lr=1e-4, weight_decay=0.01, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        x = net(F.embedding(tokens.view(ARGS.batch, -1), table) + positions)
        loss = F.cross_entropy(F.linear(x.view(-1, WIDTH), table), following)
        loss.backward()
        optimizer.step()
        return loss.item()

    report("pytorch", step, ARGS)


main()
