"""The README's chart, from the latest figures of each benchmark."""

from pathlib import Path

from harness import saved_figures

# Benchmark, which of its figures, the work and the peer.
HEADLINES = [
    ("batched_mlp", 0, "Serving a 50 MB model to 64 callers", "asyncio.to_thread"),
    ("chat_clients", 1, "Chat tokens for 8 clients", "transformers' batching"),
    ("pipeline_inference", 0, "A batch inference pipeline", "SPDL"),
    ("first_line", 0, "Starting a script on 2 ranks", "torchrun"),
    ("all_reduce", 2, "All-reduce of 25 MiB", "torch.distributed"),
    ("all_reduce", 0, "All-reduce of 4 bytes", "torch.distributed"),
    ("graph_expression", 1, "Nine ops on 8M floats, as a native graph", "PyTorch or jax.jit"),
    ("graph_training_step", 1, "A small training step, as a native graph", "PyTorch"),
    ("ciou_with_gradient", 0, "Complete IoU and its gradient", "PyTorch"),
    ("submit_chain", 0, "A chain of function calls", "ThreadPoolExecutor"),
    ("loader_speed", 1, "Loading JPEGs on 4 workers", "torch's DataLoader"),
    ("round_trip", 0, "One awaited call", "asyncio.to_thread"),
    ("sweep", 0, "13 everyday ops, 4x4", "PyTorch"),
    ("sweep", 2, "13 everyday ops, 32x32", "PyTorch"),
    ("sweep", 4, "13 everyday ops, 128x128", "PyTorch"),
    ("sweep", 6, "13 everyday ops, 512x512", "PyTorch"),
    ("conjugate_gradient", 0, "A small solver, op by op", "NumPy"),
    ("data_parallel", 0, "ResNet-50 on 2 ranks, batch 1", "torch DDP"),
    ("embedding", 0, "MiniLM text embeddings", "PyTorch"),
]


def draw(path: Path) -> None:
    """Raises `FileNotFoundError` if one of the benchmarks has never run."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = []
    for benchmark, index, work, peer in HEADLINES:
        figure = saved_figures(benchmark)[index]
        bars.append((figure.value if figure.at_least else 1 / figure.value, work, peer))
    speeds, works, peers = zip(*sorted(bars), strict=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "aioflow", "font.size": 10}):
        picture = Figure(figsize=(8.5, 0.32 * len(bars) + 0.8), layout="constrained")
        axes = picture.subplots()
        drawn = axes.barh(works, speeds, color=["#2a6fb0" if s >= 1 else "#b0552a" for s in speeds])
        labels = [f"{speed:.2f}x {peer}" for speed, peer in zip(speeds, peers, strict=True)]
        axes.bar_label(drawn, labels, padding=6)
        axes.axvline(1, color="#444", linewidth=0.8, linestyle="--")
        axes.set(xlim=(0, max(speeds) * 1.6), xlabel="speed against the peer, on two CPU cores")
        axes.spines[["top", "right"]].set_visible(False)
        picture.savefig(path, metadata={"Date": None})
