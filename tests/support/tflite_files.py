"""Small TensorFlow Lite files in each form, and LiteRT's answers for them.

A sketch is written once, in floats. LiteRT runs it to find each tensor's shape and range, from
which the other forms follow as they do in its converter.
"""

import copy

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU, RELU6 = schema.ActivationFunctionType.RELU, schema.ActivationFunctionType.RELU6

_FILTER_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}
_FIXED_RANGES = {"LOGISTIC": 0, "SOFTMAX": 0, "TANH": -1, "L2_NORMALIZATION": -1}  # each up to 1
_KEEP_THEIR_GRID = """
    AVERAGE_POOL_2D MAX_POOL_2D RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE PAD MIRROR_PAD SLICE SPLIT
    SPLIT_V STRIDED_SLICE UNPACK PACK CONCATENATION GATHER RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    DEPTH_TO_SPACE SPACE_TO_DEPTH REDUCE_MAX REDUCE_MIN MAXIMUM MINIMUM TILE SPACE_TO_BATCH_ND
    BATCH_TO_SPACE_ND
""".split()  # noqa: SIM905


class Sketch:
    """Tensors are numbers. An array among an operator's inputs becomes a constant."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self._graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self._codes, self._kinds, self._values = [], [], {}

    def input(self, *shape):
        self._graph.inputs.append(self._tensor((1, *shape), np.float32))
        return self._graph.inputs[-1]

    def weights(self, *shape):
        return (self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def add(self, kind, *inputs, options=None, outputs=1, dtype=np.float32, custom=None, **fields):
        """`options` is their table's name, less "Options"."""
        builtin = getattr(schema.BuiltinOperator, "CUSTOM" if custom else kind)
        self._codes.append(
            schema.OperatorCodeT(min(builtin, 127), kind if custom else None, builtinCode=builtin)
        )
        self._codes[-1].version += kind == "BROADCAST_TO"  # LiteRT has no first version of it
        self._kinds.append(kind)
        operands = [x if isinstance(x, int) else self._constant(x) for x in inputs]
        results = [self._tensor((), x) for x in np.broadcast_to(np.array(dtype, object), outputs)]
        operator = schema.OperatorT(len(self._codes) - 1, operands, results)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        if custom:
            operator.customOptions = list(
                flexbuffers.Dumps(custom) if isinstance(custom, dict) else custom
            )
        self._graph.operators.append(operator)
        return results[0] if outputs == 1 else results

    def conv(self, x, shape, stride=1, padding=SAME, activation=0, dilation=1):
        """Filters of shape (1, H, W, C) are depthwise."""
        kind, options = ("CONV_2D", "Conv2D")
        if shape[0] == 1:
            kind, options = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D")
        down, across = np.broadcast_to(stride, 2).tolist()
        return self.add(
            *(kind, x, self.weights(*shape), self.weights(shape[_FILTER_AXES[kind]])),
            **{"options": options, "padding": padding, "fusedActivationFunction": activation},
            **{"strideH": down, "strideW": across, "dilationHFactor": dilation},
        )

    def pool(self, kind, x, size, stride, padding=VALID, **fields):
        window = {"filterHeight": size[0], "filterWidth": size[1], "padding": padding}
        return self.add(
            kind, x, options="Pool2D", strideH=stride, strideW=stride, **window, **fields
        )

    def dense(self, x, count, depth, **fields):
        constants = self.weights(count, depth), self.weights(count)
        return self.add("FULLY_CONNECTED", x, *constants, options="FullyConnected", **fields)

    def file(self, outputs, form="float32"):
        """`form` is float32, float16, dynamic, int8 or uint8."""
        graph, values = copy.deepcopy(self._graph), dict(self._values)
        model = schema.ModelT(3, list(self._codes), [graph])
        graph.outputs = [y for operator in graph.operators for y in operator.outputs]
        content = _with_buffers(model, values)
        inputs = random_inputs(content)
        found = dict(zip(graph.outputs, run_litert(content, inputs), strict=True))
        found |= dict(zip(graph.inputs, inputs, strict=True))
        for index, y in found.items():
            graph.tensors[index].shape = list(y.shape)
        graph.outputs = np.ravel(outputs).tolist()
        if form == "float16":
            _halve(model, values)
        elif form != "float32":
            self._quantize(graph, values, found, form)
        return _with_buffers(model, values)

    def _quantize(self, graph, values, found, form):
        dtype, tensors = np.dtype("uint8" if form == "uint8" else "int8"), graph.tensors

        def put(index, scales, zeros, dtype=dtype, axis=0):
            scales = np.float32(scales).ravel()
            zeros = np.broadcast_to(zeros, scales.shape).astype(np.int64)
            tensors[index].type = getattr(schema.TensorType, dtype.name.upper())
            tensors[index].quantization = schema.QuantizationParametersT(
                scale=scales.tolist(), zeroPoint=zeros.tolist(), quantizedDimension=axis
            )
            if index in values:
                along = [-1 if at == axis else 1 for at in range(values[index].ndim)]
                levels = np.rint(values[index] / scales.reshape(along)) + zeros.reshape(along)
                values[index] = levels.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

        def cover(index, low, high, steps=255):
            scale = (max(high, 0) - min(low, 0)) / steps
            put(index, scale, np.iinfo(dtype).min - round(min(low, 0) / scale))

        floats = {at: x for at, x in (found | values).items() if x.dtype == np.float32}
        groups = {index: {index} for index in floats}
        for kind, operator in zip(self._kinds, graph.operators, strict=True):
            if kind in _KEEP_THEIR_GRID:
                own = [at for at in operator.inputs + operator.outputs if at in floats]
                joined = set().union(*(groups[at] for at in own))
                groups |= dict.fromkeys(joined, joined)
        layers = [x for x in zip(self._kinds, graph.operators, strict=True) if x[0] in _FILTER_AXES]
        own = {at for _, operator in layers for at in operator.inputs[1:] if at in values}
        for index in set(floats) - own if form != "dynamic" else ():
            parts = [floats[at] for at in groups[index]]
            cover(index, min(map(np.min, parts)), max(map(np.max, parts)))
        for kind, operator in zip(self._kinds, graph.operators, strict=True):
            if kind in _FIXED_RANGES and form != "dynamic":
                cover(operator.outputs[0], _FIXED_RANGES[kind], 1, steps=256)
        for kind, operator in layers:
            x, filters, *bias = operator.inputs
            x, *bias = bias if kind == "TRANSPOSE_CONV" else (x, *bias)
            weights, axis = values[filters], _FILTER_AXES[kind]
            if form == "uint8":
                cover(filters, weights.min(), weights.max())
            else:
                rows = np.moveaxis(np.abs(weights), axis, 0).reshape(weights.shape[axis], -1)
                put(filters, rows.max(1) / 127, 0, axis=axis)
            if form != "dynamic" and bias and bias[0] >= 0:
                scales = [tensors[at].quantization.scale for at in (x, filters)]
                put(bias[0], np.multiply(*scales), 0, np.dtype(np.int32))

    def _tensor(self, shape, dtype):
        kind = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        name = f"t{len(self._graph.tensors)}"
        self._graph.tensors.append(schema.TensorT(list(shape), kind, name=name))
        return len(self._graph.tensors) - 1

    def _constant(self, values):
        values = np.asarray(values)
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        index = self._tensor(values.shape, values.dtype)
        self._values[index] = values
        return index


def _halve(model, values):
    """Each float constant becomes float16, behind a DEQUANTIZE."""
    (graph,), code = model.subgraphs, schema.BuiltinOperator.DEQUANTIZE
    model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code))
    for index in [at for at, x in values.items() if x.dtype == np.float32]:
        half = len(graph.tensors)
        graph.tensors.append(schema.TensorT(graph.tensors[index].shape, schema.TensorType.FLOAT16))
        graph.operators.insert(0, schema.OperatorT(len(model.operatorCodes) - 1, [half], [index]))
        values[half] = values.pop(index).astype(np.float16)


def _with_buffers(model, values):
    model.buffers = [schema.BufferT()]
    for index, tensor in enumerate(model.subgraphs[0].tensors):
        tensor.buffer = len(model.buffers) if index in values else 0
        if index in values:
            model.buffers.append(schema.BufferT(np.frombuffer(values[index].tobytes(), np.uint8)))
    return packed(model)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpacked(content):
    return schema.ModelT.InitFromPackedBuf(content)


def random_inputs(content, seed=0):
    random, inputs = np.random.default_rng(seed), []
    for x in Interpreter(model_content=content).get_input_details():
        levels = random.integers(0, 256, x["shape"], np.uint8)
        is_float = x["dtype"] == np.float32
        inputs.append(np.float32(levels / 64 - 1.5) if is_float else levels.view(x["dtype"]))
    return inputs


def run_litert(content, inputs, kernels=OpResolverType.BUILTIN_REF):
    peer = Interpreter(model_content=content, experimental_op_resolver_type=kernels, num_threads=1)
    peer.allocate_tensors()
    for x, values in zip(peer.get_input_details(), inputs, strict=True):
        peer.set_tensor(x["index"], values)
    peer.invoke()
    return [peer.get_tensor(y["index"]) for y in peer.get_output_details()]


# Whole networks


def classifier(form):
    """The layers of a MobileNet and a ResNet, with Keras's separate pads."""
    s = Sketch()
    x = s.add("PAD", s.input(13, 11, 3), [[0, 0], [1, 1], [1, 2], [0, 0]])
    x = s.conv(x, (9, 3, 3, 3), 1, VALID, RELU)
    x = s.pool("MAX_POOL_2D", s.add("PAD", x, [[0, 0], [1, 1], [1, 1], [0, 0]]), (3, 3), 2)
    y = s.conv(s.conv(x, (1, 3, 3, 9), activation=RELU6), (9, 1, 1, 9))
    x = s.add("ADD", x, y, options="Add", fusedActivationFunction=RELU)
    x = s.add(
        "CONCATENATION",
        s.conv(x, (5, 1, 1, 9)),
        s.conv(x, (3, 3, 3, 9)),
        options="Concatenation",
        axis=3,
    )
    x = s.add("RESHAPE", s.pool("AVERAGE_POOL_2D", x, (4, 6), 3), [1, -1])
    return s.file(s.add("SOFTMAX", s.dense(x, 4, 16), options="Softmax", beta=1.0), form)


def autoencoder(form):
    s = Sketch()
    return s.file(s.dense(s.dense(s.input(37), 7, 37, fusedActivationFunction=RELU), 37, 7), form)


def detector(**changes):
    s, settings = Sketch(), {"max_detections": 9, "max_classes_per_detection": 1, "num_classes": 3}
    settings |= {"nms_score_threshold": 0.6, "nms_iou_threshold": 0.3}
    settings |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    x = s.input(5, 4, 3)
    codes, scores = (s.add("RESHAPE", s.conv(x, (4, 3, 3, 3)), [1, 20, 4]) for _ in range(2))
    anchors = s.random.uniform(0.2, 0.8, (20, 4))
    inputs = (codes, s.add("LOGISTIC", scores), anchors)
    return s.file(
        s.add("TFLite_Detection_PostProcess", *inputs, outputs=4, custom=settings | changes)
    )
