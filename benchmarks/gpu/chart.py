"""Draws the GPU benchmark's results."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

_PEER, _POPCNN = "#9aa0a6", "#d9480f"


def draw_chart(device: str, rows: list[dict], path: Path) -> None:
    """`rows` has two entries for each network: batch 1, then its big batch."""
    figure = Figure(figsize=(10.5, 3.9), layout="constrained")
    figure.suptitle(
        f"GPU time of one call on an {device}, as a share of fp16's (shorter is faster)"
    )
    for axes, title, part in zip(
        figure.subplots(1, 2), ("Batch 1", "Big batch"), (rows[::2], rows[1::2]), strict=True
    ):
        places = range(len(part))
        peers = [min(row["fp16_graph"], row["fp16_compiled"]) for row in part]
        shares = [row["pixels"] / peer for row, peer in zip(part, peers, strict=True)]
        grey = axes.barh([y - 0.2 for y in places], 1, 0.4, color=_PEER, label="PyTorch fp16")
        red = axes.barh([y + 0.2 for y in places], shares, 0.4, color=_POPCNN, label="popcnn")
        axes.bar_label(grey, [f"{peer:.3f} ms" for peer in peers], padding=3, fontsize=9)
        texts = [f"{r['pixels']:.3f} ms, {1 / s:.1f}x" for r, s in zip(part, shares, strict=True)]
        axes.bar_label(red, texts, padding=3, fontsize=9, fontweight="bold")
        names = [
            r["network"] + (f"\n{r['batch']:,} images" if r["batch"] > 1 else "") for r in part
        ]
        axes.set(title=title, xlim=(0, 1.22), xticks=[], yticks=places, yticklabels=names)
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    figure.legend(handles=[grey, red], loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
