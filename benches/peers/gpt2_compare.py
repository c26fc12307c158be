"""Times a training step of GPT-2 small in gradtape, JAX and eager PyTorch, and prints each one's best round.

The engines take turns, each in a process of its own. They start from the same weights, so their last losses must agree.
Options that are not listed here, such as `--batch`, go to all three.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Rounding moves the loss by far less, and a different model or optimizer by far more.
LOSS_TOLERANCE = 0.01


def measure(command: list[str], environment: dict[str, str]) -> dict:
    output = subprocess.run(command, cwd=HERE.parents[1], env=environment, check=True, stdout=subprocess.PIPE).stdout
    row = json.loads(output.splitlines()[-1])
    print(row, file=sys.stderr, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--precisions", nargs="+", choices=["tf32", "f32"], default=["tf32", "f32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--executable", type=Path, help="benches/gpt2.rs, if it is built already")
    args, shared = parser.parse_known_args()
    cargo = ["cargo", "bench", "--quiet", "--features", "pjrt", "--bench", "gpt2", "--"]
    ours = [str(args.executable.resolve())] if args.executable else cargo
    commands = [ours, *([sys.executable, str(HERE / script)] for script in ("gpt2_jax.py", "gpt2_torch.py"))]

    with tempfile.TemporaryDirectory() as cache:
        # Only the first round compiles.
        environment = os.environ | {"GRADTAPE_PJRT_CACHE": f"{cache}/ours", "JAX_COMPILATION_CACHE_DIR": f"{cache}/jax"}
        for precision in args.precisions:
            rows = [measure([*it, "--precision", precision, *shared], environment) for it in commands * args.rounds]
            print("| precision | engine | ms a step | s for the first | last loss |\n|---|---|---:|---:|---:|")
            for at, first in enumerate(rows[: len(commands)]):
                best = min(row["ms"] for row in rows[at :: len(commands)])
                cells = (
                    precision,
                    first["engine"],
                    f"{best:.1f}",
                    f"{first['first_ms'] / 1e3:.1f}",
                    f"{first['loss']:.4f}",
                )
                print(f"| {' | '.join(cells)} |", flush=True)
            if not all(abs(row["loss"] - rows[0]["loss"]) <= LOSS_TOLERANCE for row in rows):
                sys.exit("the losses differ, so the engines did not do the same work")


if __name__ == "__main__":
    main()
