"""Runs a model on any number of images, in constant memory. `run.py` joins the parts.

`inputs` cuts the files into chunks, and decodes them. A `job` does all the work for one chunk, on
this machine's `workers` or a Ray `cluster`: `predictor` runs the model, and `rows` makes the text.
`frames` gives a job a video, batch by batch.
`outputs` and `drawings` write the results so that a killed run can be resumed.
"""

from popcnn.bulk.predictor import Predictor

__all__ = ["Predictor"]
