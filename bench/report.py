"""Results as tables."""

import statistics
from collections import defaultdict

from jaxest.benchmark.measure import Record

HEADER = (
    f"{'case':<62}{'ms':>9}{'problems/s':>11}{'compile':>8}{'bandw.':>7}{'memory':>7}  speed-up"
)


def row(record: Record) -> str:
    ours, *others = record["contenders"]
    ratios = [
        f"{group} {ratio:.2f}×" + (" MISSED" if ratio < record["targets"].get(group, 0) else "")
        for group, ratio in record["ratios"].items()
    ]
    share = f"{ours['bandwidth_share']:.0%}" if "bandwidth_share" in ours else "-"
    memory = f"{ours['memory']:.2f}×" if "memory" in ours else "-"
    line = (
        f"{record['case']:<62}{ours['seconds'] * 1e3:>9.3f}{record['problems_per_second']:>11.2e}"
        f"{ours['compile_seconds']:>7.1f}s{share:>7}{memory:>7}  {', '.join(ratios)}"
    )
    return line if ours["accurate"] else f"{line}  WRONG ANSWER ({ours['error']:.1e})"


def peer_details(record: Record) -> str:
    return "    " + "; ".join(
        f"{peer['name']} {peer['ratio']:.2f}×" + ("" if peer["accurate"] else " (inaccurate)")
        for peer in record["contenders"][1:]
        if "ratio" in peer
    )


def summary(records: list[Record]) -> str:
    """Per suite, precision and class of peer: the geometric mean and the range of the speed-up."""
    ratios = defaultdict(list)
    for record in records:
        for group, ratio in record["ratios"].items():
            suite = " ".join(filter(None, [record["suite"], record.get("variant")]))
            ratios[suite, record.get("dtype", ""), group].append(ratio)
    lines = ["| Suite | Precision | Against | Mean | Least | Most |", "|---|---|---|---|---|---|"]
    for key, values in ratios.items():
        figures = statistics.geometric_mean(values), min(values), max(values)
        lines.append(f"| {' | '.join(key)} | {' | '.join(f'{x:.2f}×' for x in figures)} |")
    skipped = {
        peer["name"]: peer["skipped"]
        for record in records
        for peer in record["contenders"]
        if "skipped" in peer
    }
    return "\n".join(lines + [f"Skipped {name}: {why}" for name, why in skipped.items()])


def comparison(first: Record, second: Record) -> str:
    """jaxest's times in two runs, for the cases that both have."""

    def times(run: Record) -> dict[str, float]:
        return {f"{r['suite']} {r['case']}": r["contenders"][0]["seconds"] for r in run["results"]}

    a, b = times(first), times(second)
    common = [name for name in a if name in b]
    if not common:
        return "The runs have no case in common. Give both the same suites, --seed and --size."
    lines = [f"{'case':<72}{'first, ms':>11}{'second, ms':>12}{'first/second':>14}"]
    lines += [f"{k:<72}{a[k] * 1e3:>11.3f}{b[k] * 1e3:>12.3f}{a[k] / b[k]:>13.2f}×" for k in common]
    mean = statistics.geometric_mean(a[k] / b[k] for k in common)
    return "\n".join([*lines, f"Geometric mean: {mean:.2f}×"])
