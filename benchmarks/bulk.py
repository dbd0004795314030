"""`popcnn run` on large folders: its memory, its speed against decoding alone, and its resuming.

python -m benchmarks.bulk [--images png|jpeg] [--format jsonl|csv|parquet] [--folder DIR]
"""

import argparse
import contextlib
import filecmp
import io
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from popcnn.demo.samples import MODEL, read_samples

KILLS = 5
# The demo model's own size; and a thumbnail, which must also become grey and be resized.
IMAGES = {"png": ((28, 28), "L"), "jpeg": ((160, 120), "RGB")}


def make_folder(folder, kind, count):
    size, mode = IMAGES[kind]
    if folder.is_dir() and sum(1 for _ in folder.iterdir()) == count:
        return
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for pixels in read_samples()[0]:
        image = Image.fromarray(pixels[..., 0]).resize(size).convert(mode)
        image.save(content := io.BytesIO(), kind)
        files.append(content.getvalue())
    for number in range(count):
        (folder / f"image-{number:07}.{kind}").write_bytes(files[number % len(files)])


def run_command(folder, output, flag="--overwrite"):
    flags = ["--device=cpu", "--resize=stretch", f"--output={output}", flag]
    return [sys.executable, "-m", "popcnn", "run", str(MODEL), str(folder), *flags]


def decoding_command(folder, mode, side):
    return [sys.executable, Path(__file__).with_name("bulk_decoding.py"), folder, mode, str(side)]


def seconds(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def megabytes(parent):
    """Of all its processes together. A page that they share counts once."""
    with contextlib.suppress(psutil.Error):
        family = [parent, *parent.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in family) / 1e6
    return 0


def peak_megabytes(command):
    parent, peak = psutil.Popen(command), 0
    while parent.poll() is None:
        peak = max(peak, megabytes(parent))
        time.sleep(0.02)
    assert parent.returncode == 0
    return peak


def kill_and_resume(folder, output, whole_time):
    """Gives the size of the rows at each kill. Every kill must hit a run that is still going."""
    draft, sizes = Path(f"{output}.partial"), []
    command = run_command(folder, output, "--resume")
    for _ in range(KILLS):
        with subprocess.Popen(command) as process:
            time.sleep(random.uniform(0.05, 0.3) * whole_time)
            assert process.poll() is None, "the run ended before the kill. Try again"
            process.kill()
        sizes.append(draft.stat().st_size if draft.exists() else 0)
    subprocess.run(command, check=True)
    return sizes


def report_speed(folder, count, output, rounds):
    decode = decoding_command(folder, "L", 28)
    for path in folder.iterdir():
        path.read_bytes()  # or the first to run would wait for the disk
    commands = (decode, run_command(folder, output))
    times = [[seconds(command) for command in commands] for _ in range(rounds)]
    alone, ours = map(min, zip(*times, strict=True))
    print(
        f"{count:,} files: decoding alone {alone:.2f} s, popcnn run {ours:.2f} s "
        f"({count / ours:,.0f} a second): {alone / ours:.0%} of its speed. "
        f"By round: {', '.join(f'{a / b:.0%}' for a, b in times)}"
    )


def report_memory(folders, output):
    small, large = (peak_megabytes(run_command(folder, output)) for folder in folders)
    print(f"peak memory: {small:.1f} MB, then {large:.1f} MB: {large / small - 1:+.1%}")


def report_resuming(folder, clean):
    resumed = clean.with_stem("resumed")
    sizes = kill_and_resume(folder, resumed, seconds(run_command(folder, clean)))
    assert filecmp.cmp(clean, resumed, shallow=False), "the resumed output differs"
    print(f"killed with {', '.join(f'{n / 1e6:.1f}' for n in sizes)} MB of rows: the same bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", choices=IMAGES, default="jpeg")
    parser.add_argument("--format", choices=["jsonl", "csv", "parquet"], default="jsonl")
    parser.add_argument("--folder", type=Path, help="where to keep the images between runs")
    parser.add_argument("--counts", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument("--rounds", type=int, default=3)
    parts = ["speed", "memory", "resume"]
    parser.add_argument("--only", choices=parts, nargs="*", default=parts)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, output = options.folder or Path(scratch), Path(scratch, f"clean.{options.format}")
        folders = [root / f"{options.images}-{count}" for count in options.counts]
        for folder, count in zip(folders, options.counts, strict=True):
            make_folder(folder, options.images, count)
        seconds(run_command(folders[0], output))  # fills the kernel cache
        if "speed" in options.only:
            for folder, count in zip(folders, options.counts, strict=True):
                report_speed(folder, count, output, options.rounds)
        if "memory" in options.only:
            report_memory(folders, output)
        if "resume" in options.only:
            report_resuming(folders[1], output)


if __name__ == "__main__":
    main()
