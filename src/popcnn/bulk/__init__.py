"""Many images: `listing` cuts them into chunks, `reading` decodes one, a `job` answers it.

`workers` or a Ray `cluster` does that in parallel, and `result_file` keeps the `rows`.
"""

from popcnn.bulk.predictor import Predictor

__all__ = ["Predictor"]
