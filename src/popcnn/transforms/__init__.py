"""Passes: functions from graph to graph, each a rule over `graph/rewriter.py`.

`recognize` runs when a model is loaded, and finds its binary and int8 layers. `optimize` runs when
it is compiled, and keeps every output to the bit. `quantize` runs on request, and turns float
layers into int8. The other modules hold what these three share.
"""
