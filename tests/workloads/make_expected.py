"""Runs the workloads of benches/peers on the tensors of benches/workloads/data.rs, and writes what the test expects."""

import importlib
import itertools
import json
import math
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "benches" / "peers"))
time_torch = importlib.import_module("time_torch")
time_torch.SCALE = 0.125
time_models = importlib.import_module("time_models")
time_models.SCALE = 0.1875


def unit(stream, count):
    z = (np.arange(1, count + 1, dtype=np.uint64) + (stream << 32)) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return torch.from_numpy(((z ^ (z >> 31)) >> 11) / 2.0**53)


def summary(tensor):
    values = tensor.detach().double().flatten()
    along = [values @ (2 * unit(stream, len(values)) - 1) for stream in (0, 1)]
    return [float(f"{value:.7g}") for value in (values.norm(), *along)]


def randint(streams, classes, shape):
    return (unit(next(streams), math.prod(shape)) * classes).long().view(shape)


def initialise(parameters):
    for stream, weight in enumerate(parameters, 2000):
        bound = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        values = (weight == 1).all() + (2 * unit(stream, weight.numel()) - 1) * bound
        weight.data.copy_(values.view(weight.shape))


def run(workload):
    """For each step, the summaries of the loss and the gradients."""
    streams, steps = itertools.count(1000), []
    real_training, real_grad = time_torch.training, torch.autograd.grad

    def randn(*shape, requires_grad=False):
        radius, angle = unit(next(streams), 2 * math.prod(shape)).view(-1, 2).T
        values = (-2 * (1 - radius).log()).sqrt() * (math.tau * angle).cos()
        return values.float().view(shape).requires_grad_(requires_grad)

    def rand(*shape, requires_grad=False):
        return unit(next(streams), math.prod(shape)).float().view(shape).requires_grad_(requires_grad)

    def training(loss, parameters, *optimizer):
        parameters, losses = list(parameters), []
        initialise(parameters)
        step = real_training(lambda: losses.append(loss()) or losses[-1], parameters, *optimizer)
        for _ in range(2):
            step()
            steps.append([summary(it) for it in (losses[-1], *(weight.grad for weight in parameters))])

    with (
        patch.multiple(torch, randn=randn, rand=rand, randint=partial(randint, streams)),
        patch.object(time_torch, "training", training),
        patch.object(torch.func, "grad", torch.func.grad_and_value),
    ):
        step = workload()
    if workload is time_torch.per_example:
        gradients, loss = step()
    elif step:
        with patch.object(torch.autograd, "grad", lambda loss, sources: (real_grad(loss, sources), loss)):
            gradients, loss = step()
    return steps or [[summary(it) for it in (loss, *gradients)]]


def run_published(workload, dtype):
    """For each step, the loss and the gradients, or else the logits."""
    streams, steps, real_training = itertools.count(1000), [], time_models.training

    def noise(*shape):
        return ((2 * unit(next(streams), math.prod(shape)) - 1) * 3**0.5).float().view(shape)

    def training(loss, parameters):
        parameters, losses = list(parameters), []
        if workload is time_models.resnet:
            initialise(parameters)
        step = real_training(lambda: losses.append(loss()) or losses[-1], parameters)
        # Half of LoRA's gradients are zero at first.
        for _ in range(2 if workload is time_models.lora else 1):
            step()
            steps.append([losses[-1].detach(), *(weight.grad for weight in parameters)])

    with (
        patch.multiple(torch, randn=noise, randint=partial(randint, streams)),
        patch.object(time_models, "training", training),
    ):
        step = workload(dtype)
    return steps or [[step()[0]]]


def published(workload):
    """The summaries in f32, each followed by how far PyTorch's own bf16 result is from that tensor."""
    exact, rounded = (run_published(workload, dtype) for dtype in (torch.float32, torch.bfloat16))
    return [
        [[*summary(a), summary(a - b)[0]] for a, b in zip(*step, strict=True)]
        for step in zip(exact, rounded, strict=True)
    ]


rows = {"scale": time_torch.SCALE} | {workload.__name__: run(workload) for workload in time_torch.WORKLOADS}
rows |= {"published_scale": time_models.SCALE} | {it.__name__: published(it) for it in time_models.WORKLOADS[:3]}
lines = [f'"{name}": {json.dumps(value)}' for name, value in rows.items()]
(HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
