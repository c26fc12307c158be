"""Writes trajectories.json: PyTorch's weights after each of 20 steps, for the runs in mod.rs."""

import json
from pathlib import Path

import torch
from torch import optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

torch.set_default_dtype(torch.float64)


def trajectory(make, schedule=None, clip=None):
    weight = torch.tensor([-1.2, 1.0, 0.3, -0.7, 2.0], requires_grad=True)
    bias = torch.tensor(0.5, requires_grad=True)
    optimizer = make(weight, bias)
    scheduler = schedule(optimizer) if schedule else None

    def loss():
        optimizer.zero_grad()
        value = (10 * (weight[1:] - weight[:-1] ** 2) ** 2 + (bias.sin() - weight[:-1]) ** 2).sum() + bias**2
        value.backward()
        if clip:
            clip([weight, bias])
        return value

    points = []
    for _ in range(20):
        optimizer.step(loss)
        if scheduler:
            scheduler.step()
        points.append([*weight.tolist(), bias.item()])
    return points


def warm_up_then_cosine(optimizer):
    phases = [
        lr_scheduler.LinearLR(optimizer, 1 / 4, total_iters=3),
        lr_scheduler.CosineAnnealingLR(optimizer, 16, 0.01),
    ]
    return lr_scheduler.SequentialLR(optimizer, phases, [4])


RUNS = {
    "sgd": trajectory(lambda *p: optim.SGD(p, 2e-3, weight_decay=0.1)),
    "momentum": trajectory(lambda *p: optim.SGD(p, 2e-3, momentum=0.9)),
    "nesterov": trajectory(lambda *p: optim.SGD(p, 2e-3, momentum=0.8, nesterov=True, weight_decay=0.1)),
    "adam": trajectory(lambda *p: optim.Adam(p, 0.1)),
    "adam_options": trajectory(lambda *p: optim.Adam(p, 0.1, betas=(0.7, 0.9), eps=1e-3, weight_decay=0.2)),
    "adamw": trajectory(lambda *p: optim.AdamW(p, 0.1)),
    "groups": trajectory(
        lambda w, b: optim.AdamW([{"params": [w]}, {"params": [b], "lr": 0.05, "weight_decay": 0.5}], 0.1)
    ),
    "rmsprop": trajectory(lambda *p: optim.RMSprop(p, 0.01)),
    "rmsprop_options": trajectory(
        lambda *p: optim.RMSprop(p, 0.01, alpha=0.9, eps=1e-3, momentum=0.5, weight_decay=0.1)
    ),
    "cosine": trajectory(lambda *p: optim.Adam(p, 0.1), warm_up_then_cosine),
    "step": trajectory(lambda *p: optim.Adam(p, 0.1), lambda it: lr_scheduler.StepLR(it, 6, 0.5)),
    "linear": trajectory(lambda *p: optim.Adam(p, 0.1), lambda it: lr_scheduler.LinearLR(it, 1.0, 0.2, 12)),
    "one_cycle": trajectory(
        lambda *p: optim.Adam(p, 0.1), lambda it: lr_scheduler.OneCycleLR(it, 0.1, 21, cycle_momentum=False)
    ),
    "clip_norm": trajectory(lambda *p: optim.SGD(p, 0.01), clip=lambda p: clip_grad_norm_(p, 20.0)),
    "clip_value": trajectory(lambda *p: optim.SGD(p, 0.01), clip=lambda p: clip_grad_value_(p, 5.0)),
    "lbfgs": trajectory(lambda *p: optim.LBFGS(p, max_iter=4, history_size=3, line_search_fn="strong_wolfe")),
    "lbfgs_defaults": trajectory(lambda *p: optim.LBFGS(p, line_search_fn="strong_wolfe")),
}
lines = (f"{json.dumps(name)}: {json.dumps(points)}" for name, points in RUNS.items())
Path(__file__).with_name("trajectories.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
