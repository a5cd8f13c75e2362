"""The figures as Markdown tables and a plot."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

OURS = "vllm-qaic"


def _table(header, rows) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"


def _rate(rates) -> str:
    spread = f" ±{(max(rates) - min(rates)) / 2 / median(rates):.0%}" if len(rates) > 1 else ""
    return f"{median(rates):.0f}{spread}"


def tables(results: dict) -> str:
    """Markdown tables of each engine's throughput, latency, memory and accuracy."""
    cases = results["cases"]
    engines = results["engines"]
    speed = []
    latency = []
    for case, figures in cases.items():
        rates = {name: median(figures[name]["rate"]) for name in engines}
        ratio = rates.pop(OURS) / max(rates.values(), default=float("nan"))
        speed.append([case, *(_rate(figures[n]["rate"]) for n in engines), f"{ratio:.2f}x"])
        times = [(median(figures[n]["first"]), median(figures[n]["each"])) for n in engines]
        latency.append([case, *(f"{1e3 * first:.0f}, {1e3 * each:.1f}" for first, each in times)])
    facts = [
        [name, facts["description"], f"{facts['peak_mib']:.0f}", f"{facts['kl']:.4f}"]
        for name, facts in engines.items()
    ]
    return (
        _table(["Output tokens/s", *engines, "Ours to the fastest peer"], speed)
        + _table(["First token, and each later one, in ms", *engines], latency)
        + _table(["Engine", "Version and format", "Peak MiB", "KL from float32"], facts)
        + f"Memory reads at {results['bandwidth'] / 1e9:.0f} GB/s, which bounds one request at "
        f"{results['bound']:.0f} tokens/s with MXFP6 weights.\n"
    )


def plot(results: dict, file: Path) -> None:
    """Save a bar chart of the throughput in each case."""
    cases = results["cases"]
    figure = Figure(figsize=(7, 1.5 * len(cases)), layout="constrained")
    for axes, case in zip(figure.subplots(len(cases), squeeze=False)[:, 0], cases, strict=True):
        rates = {name: median(figures["rate"]) for name, figures in cases[case].items()}
        colours = ["tab:blue" if name == OURS else "tab:gray" for name in rates]
        axes.bar_label(axes.barh(list(rates), list(rates.values()), color=colours), fmt="%.0f")
        axes.invert_yaxis()
        axes.set_title(f"{case}: output tokens/s on a CPU", loc="left", fontsize=10)
    figure.savefig(file)
