"""The table of operators: for each of ONNX's names, what adds it to the model."""

import operator
from functools import partial
from operator import methodcaller

from nplayers import functional as F
from nplayers.layers.shaping import maximum, minimum

from . import elementwise, ml, quantized, recurrent, reductions, shaping, windows
from .elementwise import Converter, binary, comparison, unary, variadic
from .reductions import global_pool, reduction, square

_log, _sqrt = methodcaller("log"), methodcaller("sqrt")

OPERATORS: dict[str, Converter] = {
    "Conv": windows.convolution,
    "ConvTranspose": windows.transposed_convolution,
    "Gemm": reductions.gemm,
    "MatMul": reductions.matmul,
    "Einsum": reductions.contraction,
    # Sequences
    "GRU": recurrent.gru,
    "LSTM": recurrent.lstm,
    "ReverseSequence": recurrent.reverse_sequence,
    # Pools
    "MaxPool": windows.max_pool,
    "AveragePool": windows.average_pool,
    "GlobalMaxPool": global_pool("max"),
    "GlobalAveragePool": global_pool("mean"),
    # Normalizations
    "BatchNormalization": reductions.batch_norm,
    "LayerNormalization": reductions.layer_norm,
    "GroupNormalization": reductions.group_norm,
    "InstanceNormalization": reductions.instance_norm,
    "LRN": reductions.local_response_norm,
    "LpNormalization": reductions.lp_norm,
    # Activations
    "Relu": unary(F.relu),
    "LeakyRelu": elementwise.leaky_relu,
    "PRelu": elementwise.prelu,
    "Clip": elementwise.clip,
    "Sigmoid": unary(F.sigmoid),
    "Tanh": unary(F.tanh),
    "HardSigmoid": elementwise.hard_sigmoid,
    "HardSwish": unary(F.hardswish),
    "Swish": elementwise.swish,
    "Gelu": elementwise.gelu,
    "Elu": elementwise.elu,
    "Selu": elementwise.selu,
    "Softplus": unary(F.softplus),
    "Softsign": unary(elementwise.softsign),
    "Mish": unary(F.mish),
    "Softmax": reductions.softmax(log=False),
    "LogSoftmax": reductions.softmax(log=True),
    # Arithmetic
    "Add": binary(operator.add),
    "Sub": binary(operator.sub),
    "Mul": binary(operator.mul),
    "Div": binary(operator.truediv),
    "Pow": elementwise.power,
    "Sum": variadic(operator.add),
    "Mean": elementwise.mean,
    "Max": variadic(maximum),
    "Min": variadic(minimum),
    "Neg": unary(operator.neg),
    "Abs": unary(operator.abs),
    "Sign": unary(elementwise.sign),
    "Reciprocal": elementwise.reciprocal,
    "Sqrt": unary(_sqrt),
    "Exp": unary(methodcaller("exp")),
    "Log": unary(_log),
    "Erf": unary(methodcaller("erf")),
    "Sin": unary(partial(F.elementwise, function="sin")),
    "Cos": unary(partial(F.elementwise, function="cos")),
    # Choices
    "Equal": comparison(operator.eq),
    "Greater": comparison(operator.gt),
    "GreaterOrEqual": comparison(operator.ge),
    "Less": comparison(operator.lt),
    "LessOrEqual": comparison(operator.le),
    "Not": unary(elementwise.negation),
    "And": binary(operator.mul),
    "Or": binary(maximum),
    "Where": elementwise.choose,
    # Reductions
    "ReduceSum": reduction("sum"),
    "ReduceMean": reduction("mean"),
    "ReduceMax": reduction("max"),
    "ReduceMin": reduction("min"),
    "ReduceL1": reduction("sum", operator.abs),
    "ReduceL2": reduction("sum", square, _sqrt),
    "ReduceSumSquare": reduction("sum", square),
    "ReduceLogSum": reduction("sum", last=_log),
    "ReduceLogSumExp": reductions.log_sum_exp,
    # Shapes
    "Reshape": shaping.reshape,
    "Flatten": shaping.flatten,
    "Squeeze": shaping.squeeze,
    "Unsqueeze": shaping.unsqueeze,
    "Transpose": shaping.transpose,
    "DepthToSpace": shaping.depth_to_space,
    "SpaceToDepth": shaping.space_to_depth,
    "Concat": shaping.concat,
    "Slice": shaping.slice_axes,
    "Split": shaping.split,
    "Gather": shaping.gather,
    "GatherND": shaping.gather_nd,
    "Expand": shaping.expand,
    "Tile": shaping.tile,
    "Pad": shaping.pad,
    # Resizing
    "Resize": windows.resize,
    "Upsample": windows.upsample,
    # Quantization
    "QuantizeLinear": quantized.quantize,
    "DequantizeLinear": quantized.dequantize,
    "DynamicQuantizeLinear": quantized.dynamic_quantize,
    "MatMulInteger": quantized.matmul_integer,
    "ConvInteger": quantized.convolution_integer,
    # No change in evaluation mode
    "Identity": elementwise.identity,
    "Dropout": elementwise.dropout,
    "Cast": elementwise.cast,
    "CastLike": elementwise.cast_like,
}

ML_OPERATORS: dict[str, Converter] = {
    "Scaler": ml.scaler,
    "Imputer": ml.imputer,
    "Normalizer": ml.normalizer,
    "Binarizer": ml.binarizer,
    "ArrayFeatureExtractor": ml.feature_extractor,
}
"""The same for the domain `ai.onnx.ml`."""
