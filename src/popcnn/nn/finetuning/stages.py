"""From a tuned float network to the model that is deployed: int8, low-bit, or within a budget."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from popcnn.graph.tensor import Array
from popcnn.nn.exporting import from_torch
from popcnn.nn.finetuning.batches import Loader
from popcnn.nn.finetuning.budget import INT8, Plan, Tradeoff, narrowable_layers
from popcnn.nn.finetuning.learning import Learning
from popcnn.nn.finetuning.results import SHIFTS, Drop, FineTuned, hits, measure
from popcnn.nn.quantizing import Bits
from popcnn.quantization import Calibration
from popcnn.runtime.model import Model

_SAMPLE = 64  # training images, which set int8's ranges and measure each layer's harm
_TRIALS = 3
# Beside low-bit layers, any change moves the outputs far, so int8 layers are judged on their own.
_MAX_NOISE = 0.2


@dataclass(frozen=True)
class Deployment:
    """Only `validation` chooses anything. `test` only reports."""

    teacher: nn.Module
    learning: Learning
    validation: Loader | None
    test: Loader | None
    threads: int | None = None
    finish: Callable[[Model], Model] = lambda model: model  # adds preprocessing and labels

    def at(self, bits: Bits) -> FineTuned:
        if bits == INT8:
            return self._result({}, None)
        plan = dict.fromkeys(narrowable_layers(self.teacher, self._images), bits)
        student = self.learning.distill(self.teacher, plan)
        return self._result(plan, self._converted(student.module))

    def within(self, max_drop: float) -> FineTuned:
        """The fastest model that loses at most that many points of the validation accuracy."""
        say = self.learning.report.say
        is_int8_enough = self._validated("int8", self._int8).mean <= max_drop
        result = self._result(*self._search(max_drop))
        if not result.bits:
            beyond = "" if is_int8_enough else ", which is itself beyond it"
            say(f"no low-bit model is within the budget, so the result is int8{beyond}")
        elif is_int8_enough and not result.measurements["low-bit"].beats(
            result.measurements["int8"]
        ):
            say("no model within the budget beats int8 on this CPU, so the result is int8")
            kept = {name: result.measurements[name] for name in ("float", "int8")}
            return replace(result, model=self._int8, bits={}, measurements=kept)
        return result

    def _search(self, max_drop: float) -> tuple[Plan, Model | None]:
        """Bisects the time saved. Each trial lowers the bits of the last one that passed."""
        layers = narrowable_layers(self.teacher, self._images)
        self.learning.report.say(f"measuring the harm and the time of {len(layers)} layers' widths")
        tradeoff = Tradeoff.measure(self.teacher, layers, self._images, self._converted)
        best: tuple[Plan, Model | None] = ({}, None)
        start, tried, passed, failed = None, [best[0]], 0.0, 1.0
        for trial in range(_TRIALS + 1):
            if trial == _TRIALS and failed < 1:
                break
            share = 1 if trial == _TRIALS else (passed + failed) / 2
            plan = tradeoff.plan(share)
            if plan not in tried:
                tried.append(plan)
                student = self.learning.distill(self.teacher, plan, start)
                model = self._converted(student.module)
                if self._validated(describe(plan), model).is_within(max_drop):
                    best, start = (plan, model), student
            passed, failed = (share, failed) if plan == best[0] else (passed, share)
        return best

    def _result(self, plan: Plan, low_bit: Model | None) -> FineTuned:
        models = {"float": self._float, "int8": self._int8} | (
            {"low-bit": low_bit} if low_bit else {}
        )
        image = self._images if self.test is None else next(iter(self.test))[0]
        measured = measure(models, image[:1].cpu().numpy(), self.test, self.threads)
        return FineTuned(low_bit or self._int8, self.teacher, plan, measured)

    def _validated(self, title: str, model: Model) -> Drop:
        found, report = self._hits(model), self.learning.report
        accuracy, drop = float(found.mean()), Drop.between(self._float_hits, found)
        report.say(
            f"{title}: validation accuracy {accuracy:.2%}, "
            f"a drop of {drop.mean:.2f} +- {drop.standard_error:.2f} points"
        )
        report.record({"trial": title, "validation_accuracy": accuracy, "drop": asdict(drop)})
        return drop

    def _hits(self, model: Model) -> Array:
        assert self.validation is not None
        return hits(model, self.validation, self.threads, SHIFTS)

    @cached_property
    def _float_hits(self) -> Array:
        return self._hits(self._float)

    @cached_property
    def _images(self) -> Tensor:
        return self.learning.sample(_SAMPLE)

    @cached_property
    def _float(self) -> Model:
        return self._exported(self.teacher)

    @cached_property
    def _int8(self) -> Model:
        return self._calibrated(self._float, None)

    def _converted(self, module: nn.Module) -> Model:
        """Its float layers and its shortcuts become int8."""
        return self._calibrated(self._exported(module), _MAX_NOISE)

    def _exported(self, module: nn.Module) -> Model:
        on_cpu = copy.deepcopy(module).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return self.finish(from_torch(on_cpu, self._images[:1].cpu().contiguous()))

    def _calibrated(self, model: Model, max_noise: float | None) -> Model:
        calibration = Calibration(model, "cpu", self.threads, max_noise)
        calibration.observe(self._images.cpu().numpy())
        return calibration.finish().model


def describe(plan: Plan) -> str:
    """Such as "9 layers at 1,4; 1 layer at 4,4"."""
    counts = Counter(plan.values()).most_common()
    return "; ".join(f"{count} layer{'s' * (count > 1)} at {bits}" for bits, count in counts)
