"""A builder that knows Darknet's layers by their numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from popcnn import limits
from popcnn.errors import ModelError, naming
from popcnn.formats.darknet.activations import ACTIVATIONS
from popcnn.formats.darknet.cfg import Section, locate
from popcnn.formats.darknet.weights import Weights, WeightsError
from popcnn.graph.builder import GraphBuilder, Tensor, build_graph
from popcnn.graph.graph import Graph, Node
from popcnn.graph.operations import AsFloat, Operation

HEADS = ("region", "yolo")


class Assembly(GraphBuilder):
    """Layer 12's steps are named "layer12.sums" and so on, and its last one "layer12"."""

    def __init__(
        self, layers: Sequence[Section], shape: Sequence[int], weights: Weights, pad_value: int
    ) -> None:
        super().__init__()
        self.image = self.input(shape, name="input")
        self.weights, self.pad_value = weights, pad_value
        self.joined = {index for section in layers for index in _joined_by(section)}
        self._layers = layers
        self._results: list[Tensor] = []

    def assemble(self, rules: Mapping[str, Callable[[Assembly, Section], Tensor]]) -> Graph:
        names: dict[str, str] = {}
        # An activation takes a number a channel, which no file of weights pays for.
        channels = limits.Tally(limits.CFG_CHANNELS)
        last = self.image
        for section in self._layers:
            try:
                channels.add(last.shape[0], "with its input, the model")
                result = last = rules[section.kind](self, section)
                if not result.name.startswith(self.step("")):
                    # Later layers read the original. The copy serves a trace alone.
                    last = self.apply(AsFloat(), "copy", result)
            except WeightsError:
                raise
            except ModelError as error:
                raise locate(error, section) from None
            names[last.name] = f"layer{section.index}"
            self._results.append(result)
        heads = [self._results[s.index] for s in self._layers if s.kind in HEADS]
        with naming(self._layers[0].path):
            graph = build_graph(self, *heads or [last if result is self.image else result])
        nodes = tuple(
            Node(names.get(n.name, n.name), n.operation, tuple(names.get(x, x) for x in n.operands))
            for n in graph.nodes
        )
        return Graph(graph.inputs, nodes, tuple(names[name] for name in graph.outputs))

    def step(self, suffix: str) -> str:
        return f"layer{self._section.index}.{suffix}"

    def apply(self, operation: Operation, suffix: str, *operands: Tensor) -> Tensor:
        return self._add(self.step(suffix), lambda: operation, *operands)

    def activate(self, x: Tensor, default: str = "linear") -> Tensor:
        function = self._section.values.get("activation", default)
        if function not in ACTIVATIONS:
            problem = f"popcnn has no activation {function!r}. It has {', '.join(ACTIVATIONS)}"
            raise self._section.error(problem, "activation")
        return ACTIVATIONS[function](self, x, self.step(function))

    def last(self) -> Tensor:
        """The result of the layer before."""
        return self._result(len(self._results) - 1, "") if self._results else self.image

    def last_map(self) -> Tensor:
        return self._as_map(self.last())

    def sources(self, key: str) -> list[Tensor]:
        """The results of the layers that a key lists."""
        return [self._as_map(self._result(index, key)) for index in _listed(self._section, key)]

    @property
    def _section(self) -> Section:
        return self._layers[len(self._results)]

    def _result(self, index: int, key: str) -> Tensor:
        if not 0 <= index < len(self._results):
            problem = f"layer {len(self._results)} reads layer {index}, which is not an earlier one"
            raise self._section.error(problem, key)
        if self._layers[index].kind in HEADS:
            problem = f"it reads the boxes of layer {index}. Route an earlier layer to it"
            raise self._section.error(problem, key)
        return self._results[index]

    def _as_map(self, x: Tensor) -> Tensor:
        if len(x.shape) == 3:
            return x
        return self.reshape(x, (*x.shape, 1, 1), name=self._name(None, self.step("map")))


def _listed(section: Section, key: str) -> list[int]:
    return [at + section.index if at < 0 else at for at in section.integers(key)]


def _joined_by(section: Section) -> list[int]:
    """The layers whose `bin_output` Darknet turns off, since this one needs their numbers."""
    if section.kind == "route":
        return _listed(section, "layers")
    if section.kind in ("shortcut", "scale_channels", "sam"):
        return [section.index - 1, _listed(section, "from")[0]]
    return []
