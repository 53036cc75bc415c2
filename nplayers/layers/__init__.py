"""The layers and losses. Each ties a kernel to the tape, and traces to primitives."""

from .activations import (
    GELU,
    Activation,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSoftmax,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    Sign,
    SiLU,
    Softmax,
    Tanh,
)
from .building import from_config
from .compression import BinaryConv2d, BinaryLinear, Masked, MaskedConv2d, MaskedLinear
from .containers import ConformalLayers, Parallel, Residual, Sequential
from .convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from .dropout import Dropout
from .initialisation import init_identity
from .initialization import Whitening2d
from .linear import Linear
from .losses import (
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    L1Loss,
    MSELoss,
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1_loss,
    mse_loss,
)
from .module import Module, lower
from .neuron_pooling import TensorMaxPool2d
from .neurons import TensorConv2d, ToNeurons
from .normalization import BatchNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d, Normalize
from .padding import ZeroPad1d, ZeroPad2d, ZeroPad3d
from .pooling import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d
from .rescale import Rescale
from .resizing import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
)
from .respro import ReSPro
from .sample_norms import GroupNorm, LayerNorm
from .shaping import cat, maximum, minimum, stack, where
from .shaping_layers import Flatten, Identity, Unflatten
from .state import Buffer
from .step import training_step

__all__ = [
    "GELU",
    "Activation",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BCEWithLogitsLoss",
    "BatchNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BinaryConv2d",
    "BinaryLinear",
    "Buffer",
    "ConformalLayers",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CrossEntropyLoss",
    "Dropout",
    "Flatten",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Identity",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "Masked",
    "MaskedConv2d",
    "MaskedLinear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "Normalize",
    "PReLU",
    "Parallel",
    "ReLU",
    "ReLU6",
    "ReSPro",
    "Rescale",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Sign",
    "Softmax",
    "Tanh",
    "TensorConv2d",
    "TensorMaxPool2d",
    "ToNeurons",
    "Unflatten",
    "Whitening2d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
    "binary_cross_entropy_with_logits",
    "cat",
    "cross_entropy",
    "from_config",
    "init_identity",
    "l1_loss",
    "lower",
    "maximum",
    "minimum",
    "mse_loss",
    "stack",
    "training_step",
    "where",
]
