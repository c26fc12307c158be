"""What the twins of `benches/gpt2.rs` share: sizes, tokens and the timing loop."""

import argparse
import json
import statistics
import time
from collections.abc import Callable

VOCABULARY, WIDTH, HEADS = 50257, 768, 12
WARM_UP_STEPS = 4


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", choices=["cuda", "xla_cpu"], default="cuda")
    parser.add_argument("--precision", choices=["f32", "tf32"], default="tf32")
    for name, default in (("layers", 12), ("batch", 8), ("length", 1024), ("steps", 15)):
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def token_ids(args: argparse.Namespace, shift: int) -> list[int]:
    return [at * at % VOCABULARY for at in range(shift, args.batch * args.length + shift)]


def report(engine: str, step: Callable[[], float], args: argparse.Namespace) -> None:
    """`step` returns the loss, and so waits for the device."""
    times = []
    for _ in range(WARM_UP_STEPS + args.steps):
        start = time.perf_counter()
        loss = step()
        times.append((time.perf_counter() - start) * 1e3)
    median = statistics.median_high(times[WARM_UP_STEPS:])
    print(json.dumps({"engine": engine, "ms": round(median, 2), "first_ms": round(times[0]), "loss": loss}))
