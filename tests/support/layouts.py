"""Small data sets, written in the published layouts."""

import gzip
import pickle
import struct

import numpy as np
from PIL import Image


def pictures(count, shape=(3, 32, 32), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def save_picture(path, pixels=None, **options):
    """Write (C, H, W) pixels, or a small picture of noise."""
    pixels = pictures(1, (3, 8, 8))[0] if pixels is None else pixels
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(
        path, **options
    )
    return path


def write_folder(folder, images, labels, classes):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        save_picture(folder / classes[label] / f"{index:05}.png", image, compress_level=0)


def _dump(path, content):
    path.write_bytes(pickle.dumps(content, protocol=4))


def write_cifar10(parent, form):
    """Gives the folder and each split's images and labels."""
    folder = parent / f"cifar-10-batches-{'py' if form == 'python' else 'bin'}"
    folder.mkdir(parents=True)
    images, labels = pictures(24), np.arange(24) * 7 % 10
    for index, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]):
        part = slice(4 * index, 4 * index + 4)
        rows = images[part].reshape(4, 3072)
        if form == "python":
            _dump(folder / name, {"data": rows, "labels": labels[part].tolist()})
        else:
            np.column_stack([labels[part], rows]).astype(np.uint8).tofile(folder / f"{name}.bin")
    return folder, {"train": (images[:20], labels[:20]), "test": (images[20:], labels[20:])}


def write_cifar100(parent, form, count=12):
    """Gives the folder and each split's images, fine labels and coarse labels."""
    folder = parent / f"cifar-100-{form}"
    folder.mkdir(parents=True)
    names = {
        "fine_label_names": [f"fine_{i}" for i in range(100)],
        "coarse_label_names": [f"coarse_{i}" for i in range(20)],
    }
    splits = {}
    for seed, split in enumerate(("train", "test")):
        images, fine = pictures(count, seed=seed), (np.arange(count) * 33 + seed) % 100
        splits[split], rows = (images, fine, fine // 5), images.reshape(count, 3072)
        if form == "python":
            labels = {"fine_labels": fine.tolist(), "coarse_labels": (fine // 5).tolist()}
            _dump(folder / split, {"data": rows, **labels})
        else:
            np.column_stack([fine // 5, fine, rows]).astype(np.uint8).tofile(
                folder / f"{split}.bin"
            )
    if form == "python":
        _dump(folder / "meta", names)
    else:
        for key, lines in names.items():
            (folder / f"{key}.txt").write_text("\n".join(lines) + "\n")
    return folder, splits


def idx_files(images, labels):
    """The four gzipped files of an MNIST-like set, by name, with the same data in both splits."""
    contents = {
        "images-idx3": struct.pack(">4I", 2051, *images.shape) + images.tobytes(),
        "labels-idx1": struct.pack(">2I", 2049, len(labels)) + bytes(labels),
    }
    return {
        f"{prefix}-{kind}-ubyte.gz": gzip.compress(content)
        for prefix in ("train", "t10k")
        for kind, content in contents.items()
    }


def write_tiny_imagenet(parent):
    """Three classes of flat grey pictures: an image's grey level is 80 times its label."""
    folder = parent / "tiny-imagenet-200"
    ids, annotations = ["n01", "n02", "n03"], []
    for label, wnid in enumerate(ids):
        colour = np.full((3, 64, 64), 80 * label, np.uint8)
        save_picture(folder / "train" / wnid / "images" / f"{wnid}_0.JPEG", colour)
        save_picture(folder / "train" / wnid / "images" / f"{wnid}_1.JPEG", colour[:1])
        (folder / "train" / wnid / f"{wnid}_boxes.txt").write_text(f"{wnid}_0.JPEG\t0\t0\t9\t9\n")
        save_picture(folder / "val" / "images" / f"val_{2 - label}.JPEG", colour)
        annotations.append(f"val_{2 - label}.JPEG\t{wnid}\t0\t0\t9\t9\n")
    save_picture(folder / "test" / "images" / "test_0.JPEG")
    (folder / "val" / "val_annotations.txt").write_text("".join(annotations))
    (folder / "wnids.txt").write_text("n03\nn01\nn02\n")
    (folder / "words.txt").write_text("n01\ttree frog, Hyla\nn02\tcrane\nn03\tcrane\nn04\tcat\n")
    return folder


TEXT_FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no last newline": str.rstrip,
}


def rewrite_text_files(folder, form):
    for path in folder.rglob("*.txt"):
        path.write_bytes(TEXT_FORMS[form](path.read_text()).encode())
