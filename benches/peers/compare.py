"""Times gradtape and its peers in turn, and prints the ratios and the peak memory.

Each measurement is a process of its own. The engines take turns on one workload before the next, so that a drift in
the machine's speed reaches them alike.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PAGE = ROOT / "docs" / "performance.md"
CHART = ROOT / "docs" / "performance.svg"
GENERATED = re.compile(r"(<!-- compare.py begins -->\n).*(<!-- compare.py ends -->)", re.DOTALL)

SMALL = ["chain", "pointwise", "mlp", "cnn", "lstm", "gpt", "pinn", "per_example"]
MODELS = ["decode", "lora", "resnet", "decode_bf16", "lora_bf16", "resnet_bf16"]
LOOPS = ["leapfrog", "kalman", "predator", "kepler"]
WORKLOADS = SMALL + MODELS + LOOPS
# The workloads that only one of our engines and one peer run, and that peer's script for them.
PAIRS = dict.fromkeys(MODELS, ("gradtape", "pytorch", "time_models.py"))
PAIRS |= dict.fromkeys(LOOPS, ("gradtape-traced", "jax-jit", "time_loops.py"))
# Each of our engines, with the peers that it is compared to.
RIVALS = {
    "gradtape": ["pytorch", "candle", "burn", "tensorflow"],
    "gradtape-traced": ["pytorch-compile", "jax-jit", "tensorflow-function"],
    "gradtape-pjrt": ["jax-jit"],
}
ENGINES = list(dict.fromkeys(engine for ours, peers in RIVALS.items() for engine in (ours, *peers)))
SCRIPTS = {
    "pytorch": "time_torch.py",
    "pytorch-compile": "time_torch.py --compile",
    "tensorflow": "time_tensorflow.py",
    "tensorflow-function": "time_tensorflow.py --compile",
    "jax-jit": "time_jax.py",
}

# The lines that one engine printed for one workload, one for each round.
Rows = dict[tuple[str, str], list[dict]]


@dataclass
class Results:
    rows: Rows
    engines: list[str]
    workloads: list[str]

    def value(self, engine: str, workload: str, field: str) -> float | None:
        values = [row[field] for row in self.rows.get((engine, workload), []) if row.get(field) is not None]
        return min(values) if values else None

    def ratio(self, ours: str, peer: str, workload: str) -> float | None:
        theirs, own = self.value(peer, workload, "ms"), self.value(ours, workload, "ms")
        return theirs / own if theirs and own else None

    def peers_of(self, ours: str) -> list[str]:
        return [peer for peer in RIVALS[ours] if peer in self.engines and ours in self.engines]


def built(*arguments: str) -> str:
    """Builds with cargo, and returns the executable."""
    command = ["cargo", *arguments, "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    artifacts = [message for message in map(json.loads, output.splitlines()) if message.get("executable")]
    return next(it["executable"] for it in artifacts if it["target"]["name"].startswith(("workloads", "time-")))


def command_for(engine: str, peers_target: Path) -> list[str]:
    if engine in RIVALS:
        return [built("bench", "--features", "pjrt,jit", "--bench", "workloads", "--no-run"), "--engine", engine]
    if engine in SCRIPTS:
        return [sys.executable, *SCRIPTS[engine].split()]
    manifest = HERE / engine / "Cargo.toml"
    return [built("build", "--release", f"--manifest-path={manifest}", f"--target-dir={peers_target.resolve()}")]


def taking_part(commands: dict[str, list[str]], workload: str) -> list[tuple[str, list[str]]]:
    if workload not in PAIRS:
        return list(commands.items())
    ours, peer, script = PAIRS[workload]
    pair = [(ours, commands.get(ours, [])), (peer, [sys.executable, script])]
    return [(engine, command) for engine, command in pair if engine in commands]


def measure(commands: dict[str, list[str]], workloads: list[str], rounds: int, limit: float) -> tuple[Rows, list[str]]:
    """Returns what was measured, and the runs that failed."""
    rows: Rows = {}
    failures = []
    for workload in workloads:
        too_slow = set()
        for engine, command in taking_part(commands, workload) * rounds:
            if engine in too_slow:
                continue
            try:
                run = subprocess.run(
                    [*command, workload], cwd=HERE, check=False, capture_output=True, text=True, timeout=limit
                )
            except subprocess.TimeoutExpired:
                too_slow.add(engine)
                print(f"{engine} took over {limit:g} s on {workload}, and is left out", file=sys.stderr)
                continue
            if run.returncode != 0:
                failures.append(f"{engine} on {workload}")
                print(f"{failures[-1]} failed:\n{run.stderr}", file=sys.stderr)
            for line in run.stdout.splitlines():
                if line.startswith("{"):
                    print(line, file=sys.stderr)
                    rows.setdefault((engine, workload), []).append(json.loads(line))
    return rows, failures


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(title: str, engines: list[str], workloads: list[str], cell: Callable[[str, str], float | None]) -> str:
    lines = [["", *engines], ["---", *["---:"] * len(engines)]]
    lines += [[f"`{workload}`", *(figure(cell(engine, workload)) for engine in engines)] for workload in workloads]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables_of_all_engines(results: Results, workloads: list[str]) -> list[str]:
    ratios = [
        table(f"The peer's time divided by {ours}'s", peers, workloads, partial(results.ratio, ours))
        for ours in RIVALS
        if (peers := results.peers_of(ours))
    ]
    fields = {
        "ms": "Milliseconds a step",
        "first_ms": "Milliseconds for the first step",
        "peak_mb": "Peak memory above the idle process, in MiB",
    }
    return ratios + [table(fields[it], results.engines, workloads, partial(results.value, field=it)) for it in fields]


def table_of_a_pair(results: Results, title: str, workloads: list[str]) -> str:
    ours, peer, _ = PAIRS[workloads[0]]
    columns = {"ratio": partial(results.ratio, ours, peer)}
    for field, unit in {"ms": "ms", "first_ms": "ms, first", "peak_mb": "MiB"}.items():
        columns[f"our {unit}"] = partial(results.value, ours, field=field)
        columns[f"its {unit}"] = partial(results.value, peer, field=field)
    return table(f"{title}: {ours} against {peer}", [*columns], workloads, lambda column, it: columns[column](it))


def tables(results: Results) -> str:
    small, models, loops = ([it for it in group if it in results.workloads] for group in (SMALL, MODELS, LOOPS))
    pairs = [table_of_a_pair(results, title, it) for title, it in [("Models", models), ("Loops", loops)] if it]
    return "\n".join((tables_of_all_engines(results, small) if small else []) + pairs)


def draw(results: Results) -> None:
    import matplotlib.pyplot as plt  # only `--write` needs it

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "gradtape"}
    compared = [ours for ours in RIVALS if results.peers_of(ours)]
    chart, panels = plt.subplots(len(compared), figsize=(11, 3.2 * len(compared)), squeeze=False, layout="constrained")
    for (panel,), ours in zip(panels, compared, strict=True):
        peers = results.peers_of(ours)
        names = [name for name in results.workloads if any(results.ratio(ours, peer, name) for peer in peers)]
        width = 0.8 / len(peers)
        for index, peer in enumerate(peers):
            ratios = {x: r for x, name in enumerate(names) if (r := results.ratio(ours, peer, name))}
            places = [x - 0.4 + (index + 0.5) * width for x in ratios]
            bars = panel.bar(places, [ratio - 1 for ratio in ratios.values()], width, bottom=1, label=peer)
            panel.bar_label(bars, [f"{r:.0f}" if r >= 10 else f"{r:.1f}" for r in ratios.values()], fontsize=7)
        panel.set(yscale="log", title=f"The peer's time divided by {ours}'s")
        panel.set_xticks(range(len(names)), names, fontsize=7)
        panel.yaxis.set_major_formatter("{x:g}×")
        panel.yaxis.set_minor_formatter("")
        panel.axhline(1, color="black", linewidth=0.8)
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    chart.savefig(CHART, metadata={"Date": None})


def write(results: Results, machine: str, rounds: int) -> None:
    draw(results)
    source = f"the best of {rounds} rounds" if rounds > 1 else "from one round"
    method = f"Measured on {machine}, with {os.cpu_count()} cores. Each figure is {source}."
    section = f"{method}\n\n![Each peer's time divided by gradtape's]({CHART.name})\n\n{tables(results)}\n"
    PAGE.write_text(GENERATED.sub(lambda found: found[1] + section + found[2], PAGE.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--rounds", type=int, default=3, help="how many times each engine takes its turn")
    parser.add_argument("--limit", type=float, default=300, help="seconds after which a run is left out")
    parser.add_argument("--peers-target", type=Path, default=ROOT / "target" / "peers", help="for candle and burn")
    parser.add_argument("--write", metavar="CPU", help=f"update {PAGE.name} and its chart, naming this processor")
    args = parser.parse_args()
    # gradtape looks for its plug-in among the packages of `python3`, which should be this one.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    results = Results({}, [engine for engine in ENGINES if engine in args.engines], args.workloads)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.write and not any(map(results.peers_of, RIVALS)):
        parser.error("--write needs one of our engines and one of its peers")
    if args.write and not GENERATED.search(PAGE.read_text()):
        parser.error(f"{PAGE} has lost the comments that mark where the tables go")

    commands = {engine: command_for(engine, args.peers_target) for engine in results.engines}
    results.rows, failures = measure(commands, args.workloads, args.rounds, args.limit)
    print(tables(results))
    if failures:
        sys.exit(f"failed, so nothing was written: {', '.join(failures)}")
    if args.write:
        write(results, args.write, args.rounds)


if __name__ == "__main__":
    main()
