"""A ResNet's forward pass in PyTorch, read off the keys of a torchvision state_dict."""

import itertools


def features(state, x):
    from torch.nn import functional as F

    def unit(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        x = F.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(state[f"{norm}.{name}"] for name in names))

    x = F.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, index in itertools.product(range(1, 5), range(6)):
        block = f"layer{stage}.{index}"
        if f"{block}.conv1.weight" not in state:
            continue
        length = 3 if f"{block}.conv3.weight" in state else 2
        y, stride = x, 2 if stage > 1 and index == 0 else 1
        for i in range(1, length + 1):
            y = unit(y, f"{block}.conv{i}", f"{block}.bn{i}", stride if i == length - 1 else 1)
            y = y.relu() if i < length else y
        if f"{block}.downsample.0.weight" in state:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return x.mean((2, 3))


def logits(state, x):
    return features(state, x) @ state["fc.weight"].T + state["fc.bias"]
