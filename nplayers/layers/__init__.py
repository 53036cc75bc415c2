"""The layers and losses. Each ties a kernel to the tape, and lowers to primitives."""

from .activations import Hardtanh, PReLU, ReLU, Sign
from .building import from_config
from .compression import BinaryConv2d, BinaryLinear, Masked, MaskedConv2d, MaskedLinear
from .containers import ConformalLayers, Residual, Sequential
from .convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from .dropout import Dropout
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
from .module import Buffer, Module, lower
from .neurons import TensorConv2d, ToNeurons
from .normalization import BatchNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d, Normalize
from .pooling import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d
from .rescale import Rescale
from .respro import ReSPro
from .shaping import Flatten, Identity
from .step import training_step

__all__ = [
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
    "Hardtanh",
    "Identity",
    "L1Loss",
    "Linear",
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
    "ReLU",
    "ReSPro",
    "Rescale",
    "Residual",
    "Sequential",
    "Sign",
    "TensorConv2d",
    "ToNeurons",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "from_config",
    "l1_loss",
    "lower",
    "mse_loss",
    "training_step",
]
