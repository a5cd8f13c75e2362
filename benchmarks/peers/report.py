"""The figures as Markdown tables and a plot."""

from pathlib import Path
from statistics import median

from matplotlib import rc_context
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
        f"{results['bound']:.0f} tokens/s with refined MXFP6 weights.\n"
    )


def plot(results: dict, file: Path) -> None:
    """Save bar charts of each engine's throughput in each case, beside its KL and its memory."""
    engines = results["engines"]
    panels = [
        ("KL from float32 (less is better)", "%.3f", [facts["kl"] for facts in engines.values()]),
        ("Peak MiB (less is better)", "%.0f", [facts["peak_mib"] for facts in engines.values()]),
    ]
    for case, figures in results["cases"].items():
        rates = [median(figures[name]["rate"]) for name in engines]
        panels.append((f"{case}: output tokens/s", "%.0f", rates))
    rows = -(-len(panels) // 2)
    figure = Figure(figsize=(9, 1.5 * rows), layout="constrained")
    colours = ["tab:blue" if name == OURS else "tab:gray" for name in engines]
    for at, (title, form, values) in enumerate(panels):
        axes = figure.add_subplot(rows, 2, at + 1)
        axes.bar_label(axes.barh(list(engines), values, color=colours), fmt=form)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_title(title, loc="left", fontsize=10)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(file)
