"""Writes networks.jsonl.gz: volumes, sampling, scattering and losses, each stated in PyTorch."""

import random
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from oracle import FUNCTIONS, case, refusal, write
from oracle import noise as r


def ctc_loss(log_probs: torch.Tensor, targets: torch.Tensor, input_lengths: torch.Tensor, target_lengths: torch.Tensor) -> torch.Tensor:
    """`log_probs` is [batch, time, classes], class 0 is the blank, and there is one loss for each sequence."""
    losses = []
    for scores, target, steps, count in zip(log_probs, targets, input_lengths, target_lengths):
        path = [0] + [label for symbol in target[:count].tolist() for label in (symbol, 0)]
        reached = {at: scores[0, path[at]] for at in range(min(2, len(path)))}
        for row in scores[1:steps]:
            before, reached = reached, {}
            for at, label in enumerate(path):
                may_skip = at >= 2 and label != path[at - 2]
                ways = [before[at - back] for back in range(3 if may_skip else 2) if at - back in before]
                if ways:
                    reached[at] = torch.stack(ways).logsumexp(0) + row[label]
        losses.append(-torch.stack([reached[at] for at in (len(path) - 1, len(path) - 2) if at in reached]).logsumexp(0))
    return torch.stack(losses)


def grid_sample(x: torch.Tensor, grid: torch.Tensor, padding: str, align_corners: bool) -> torch.Tensor:
    """Bilinear. PyTorch's own, written out so that it has a second derivative."""
    taps = []
    for place, size in zip(grid.unbind(-1), (x.shape[3], x.shape[2])):
        place = (place + 1) / 2 * (size - 1) if align_corners else ((place + 1) * size - 1) / 2
        place = place.clamp(0, size - 1) if padding == "border" else place
        low = place.detach().floor()
        pairs = [(low, low + 1 - place), (low + 1, place - low)]
        taps.append([(at.long().clamp(0, size - 1), weight * ((at >= 0) & (at < size))) for at, weight in pairs])
    batch = torch.arange(len(x)).view(-1, 1, 1)
    terms = [x[batch, :, row, column] * (across * down)[..., None] for column, across in taps[0] for row, down in taps[1]]
    return sum(terms).permute(0, 3, 1, 2)


NETWORKS = {
    "conv3d": F.conv3d,
    "conv_transpose3d": F.conv_transpose3d,
    "max_pool3d": lambda x, window, **options: F.max_pool3d(x, window, **options),
    "avg_pool3d": lambda x, window, **options: F.avg_pool3d(x, window, **options),
    "grid_sample": grid_sample,
    "scatter": lambda x, index, values, axis: x.scatter(axis, index, values),
    "scatter_max": lambda x, index, values, axis: x.scatter_reduce(axis, index, values, "amax"),
    "masked_select": lambda x, mask: x[mask],
    "nonzero": torch.nonzero,
    "repeat_interleave": lambda x, repeats, axis: x.repeat_interleave(repeats, axis),
    "unfold": lambda x, axis, size, step: x.unfold(axis, size, step),
    "pixel_shuffle": lambda x, factor: F.pixel_shuffle(x, factor),
    "ctc_loss": ctc_loss,
    "kl_div": lambda log_q, p: F.kl_div(log_q, p, reduction="none"),
    "cosine_similarity": lambda a, b, axis: F.cosine_similarity(a, b, axis),
}
FUNCTIONS.update(NETWORKS)


def c(name: str, *inputs: torch.Tensor, order: int = 2, **attrs) -> dict:
    return case(name, inputs, attrs, order)


def sizes(rank: int, low: int = 1, high: int = 5) -> tuple[int, ...]:
    return tuple(random.randint(low, high) for _ in range(rank))


def networks() -> Iterator[dict]:
    groups = random.randint(1, 2)
    volume, kernel = r((2, 2 * groups, *sizes(3, 3, 5))), sizes(3, 1, 3)
    options = {"stride": list(sizes(3, 1, 2)), "padding": [random.randint(0, k // 2) for k in kernel]}
    yield c("conv3d", volume, r((3 * groups, 2, *kernel)), r((3 * groups,)), groups=groups, **options)
    yield c("conv_transpose3d", volume, r((2 * groups, 1, *kernel)), groups=groups, **options)
    distinct = torch.randperm(volume.numel()).view_as(volume).double() / 100
    yield from (c(name, distinct, window=list(kernel), **options) for name in ("max_pool3d", "avg_pool3d"))
    image = r((2, 3, *sizes(2, 2, 6)))
    for padding in ("zeros", "border"):
        grid = r((2, *sizes(2), 2), -1.3, 1.3) + 0.00037  # off the pixels' centres, which are kinks
        yield from (c("grid_sample", image, grid, padding=padding, align_corners=flag) for flag in (False, True))
    yield c("pixel_shuffle", r((2, 8, *sizes(2))), factor=2)

    rows, columns = sizes(2, 3, 7)
    x = r((rows, columns))
    yield c("scatter", x, torch.rand(rows, columns).argsort(1)[:, :2], r((rows, 2)), axis=1)
    yield c("scatter_max", x, torch.randint(rows, (9, columns)), r((9, columns)) + 0.0005, axis=0)
    yield from (c("masked_select", x, mask) for mask in (x > 0, x[:, 0] > 0, x > 9))
    yield from (c("nonzero", x > limit) for limit in (0, 9))
    yield c("repeat_interleave", x, repeats=random.randint(1, 3), axis=random.randint(-2, 1))
    yield c("unfold", x, axis=random.randint(0, 1), size=random.randint(1, 3), step=random.randint(1, 3))
    yield from (c("kl_div", x, r(x.shape, 0.1, 1.0)), c("cosine_similarity", x, r(x.shape), axis=-1))
    lengths = torch.tensor([9, 7, random.randint(1, 9)]), torch.tensor([4, random.randint(1, 3), 0])
    yield c("ctc_loss", r((3, 9, 4)).log_softmax(2).round(decimals=3), torch.randint(1, 4, (3, 4)), *lengths)
    yield refusal("scatter", [x, torch.full((rows, 1), columns), r((rows, 1))], {"axis": 1})
    yield refusal("unfold", [x], {"axis": 0, "size": rows + 1, "step": 1})


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    write("networks.jsonl.gz", [row for _ in range(3) for row in networks()])
