"""File names that promise another format than the one that a command writes."""

from collections.abc import Collection
from pathlib import Path

# Any other suffix, as in model.v2, is only part of a name.
_FORMATS = """
    .onnx .h5 .hdf5 .hdf .c .tflite .lite .litert .pb .pbtxt .keras .pt .pth .pt2 .pte .ptl
    .torchscript .ckpt .safetensors .gguf .ggml .mlmodel .mlpackage .mlmodelc .engine .plan .trt
    .ort .xml .param .ncnn .mnn .rknn .dlc .hef .nnef .caffemodel .pdmodel .pmml .npz .npy .pkl
    .pickle .joblib .mat .json .yaml .yml .txt .csv .xlsx .xls .ods .parquet .feather .zip .gz .tar
    .png .jpg .jpeg .pdf .html .py .js .wasm .h .cc .cpp .hpp .ino .rs .so .dll
"""


def check_suffix(path: Path, own: Collection[str], formats: str) -> None:
    """Refuse `path` if its suffix is a format's but not one of `own`, which `formats` words."""
    if (suffix := path.suffix.lower()) in _FORMATS.split() and suffix not in own:
        raise ValueError(f"cannot write {suffix} files: {formats}")
