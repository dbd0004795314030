"""One reader under atheris, in a process of its own: the fuzzer ends it when it is done."""

import faulthandler
import json
import os
import resource
import sys
from pathlib import Path

import atheris
from atheris.import_hook import HookManager

MEMORY_CAP, HANG_SECONDS, LONGEST_SAMPLE = 2**31, 30, 2**17


def instrumenting():
    """As `atheris.instrument_imports`, for branches alone.

    A comparison that atheris traces never frees its result, which here is often an array.
    """
    # The vocabulary of IR takes most of the time, and its branches say little.
    skipped = {"popcnn.backends.cpu.ir"}
    return HookManager({"popcnn"}, skipped, enable_loader_override=True, trace_dataflow=False)


def main(name, folder, seconds):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    os.environ["POPCNN_CACHE"] = str(folder.parent / "kernels")
    with instrumenting():
        import popcnn.backends.cpu.backend
        import popcnn.formats.tflite
        import popcnn.runtime.model
        import popcnn.training.checkpoint
        import popcnn.transforms.fixed_point  # noqa: F401
    from tests.fuzz.readers import READERS, Trial

    reader, corpus = READERS[name], folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    seeds, trial = reader.samples(folder), Trial(reader, folder)
    for number, seed in enumerate(seeds):
        (corpus / f"seed{number}").write_bytes(seed)

    def execute(sample):
        (folder / "last-sample").write_bytes(sample)
        # Unlike the fuzzer's own alarm, this also ends a hang in native code.
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        trial(sample)
        faulthandler.cancel_dump_traceback_later()
        (folder / "counts.json").write_text(json.dumps(trial.counts))

    def mutate(sample, longest, seed):
        def change_bytes(content):
            return atheris.Mutate(content, max(len(content), 1) + 64)

        return reader.mutated(sample, seeds[seed % len(seeds)], seed, change_bytes)[:longest]

    flags = [f"-max_total_time={seconds}", f"-max_len={LONGEST_SAMPLE}", "-mutate_depth=2"]
    flags += [f"-artifact_prefix={folder}/", "-report_slow_units=10"]
    atheris.Setup([name, *flags, str(corpus)], execute, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
