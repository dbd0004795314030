"""What the engine asks of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from popcnn.errors import InputError
from popcnn.graph.boxes import Head, Selection
from popcnn.graph.graph import Graph
from popcnn.graph.images import Fitting, Images
from popcnn.graph.signature import Signature
from popcnn.graph.tensor import Array
from popcnn.plan.stage import Plan
from popcnn.plan.summary import KernelChoice, StageTime

Request = tuple[str, int | None, str]  # a device, threads and a precision, as a user named them


class Program(Protocol):
    """A compiled plan. Several threads may call it at once."""

    @property
    def plan(self) -> Plan: ...

    @property
    def choices(self) -> Sequence[KernelChoice]:
        """One for each stage."""

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fills `outputs`. All arrays are checked, C-contiguous, aligned and not empty."""

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[StageTime]:
        """Times each stage alone."""


class ImageProgram(Protocol):
    """A program behind the kernel that resizes images. Several threads may call it at once."""

    def run(self, images: Images) -> Sequence[Any]:
        """The outputs, where the images are. On the host there is at least one image."""

    def start_early(self, array: Any, bgr: bool) -> Any:
        """Queues the network on a GPU array like the last call's, for `find_boxes`; or gives None.

        The caller's checks then cost no time, since the GPU works meanwhile.
        """

    def find_boxes(
        self, images: Images, selection: Selection, started: Any
    ) -> tuple[Array, list[int]]:
        """A new array of shape (images, most boxes, ROW), and how many rows of each count."""


class Backend(Protocol):
    request: Request  # what `open_backend` made it from

    @property
    def description(self) -> str:
        """The device and the code path, for people."""

    def compile(self, graph: Graph) -> Program:
        """Rewrites and plans the graph, then generates its code."""

    def for_images(self, variant: Variant, fitting: Fitting, heads: Sequence[Head]) -> ImageProgram:
        """`variant` takes floats. If there are `heads`, its outputs are what they read."""


@dataclass(frozen=True)
class Variant:
    """A network compiled for one form of input and one set of outputs."""

    signature: Signature
    program: Program


@runtime_checkable
class CachingBackend(Backend, Protocol):
    def compile_cached(self, graph: Graph) -> Program:
        """As `compile`, but the whole program is kept on disk, with its weights."""


@runtime_checkable
class GpuBackend(Backend, Protocol):
    def call_on_gpu(
        self,
        select: Callable[[bool, tuple[str, ...]], Variant],
        names: tuple[str, ...],
        inputs: Sequence[Any],
        out: Sequence[Any] | None,
        stream: Any,
    ) -> Sequence[Any]:
        """Checks GPU arrays and queues a call. `select(pixels, names)` gives the variant."""


def gpu_array_error(backend: Backend) -> InputError:
    return InputError(
        f"the input is on a GPU, but the engine is on {backend.description}. "
        f"Compile with device='cuda', or copy the input to the host"
    )
