"""MobileNetV3-Small's forward pass in PyTorch, read off the keys of timm's state_dict."""

HALVING = ("blocks.0.0", "blocks.1.0", "blocks.2.0", "blocks.4.0")


def logits(state, x):
    from torch.nn import functional as F

    def convolve(x, name, stride=1):
        weight, bias = state[f"{name}.weight"], state.get(f"{name}.bias")
        groups = x.shape[1] // weight.shape[1]
        return F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, groups=groups)

    def unit(x, block, conv, norm, stride=1):
        names = ("running_mean", "running_var", "weight", "bias")
        x = convolve(x, f"{block}{conv}", stride)
        return F.batch_norm(x, *(state[f"{block}{norm}.{name}"] for name in names))

    def gated(x, block):
        if f"{block}se.conv_reduce.weight" not in state:
            return x
        hidden = convolve(F.adaptive_avg_pool2d(x, 1), f"{block}se.conv_reduce").relu()
        return x * F.hardsigmoid(convolve(hidden, f"{block}se.conv_expand"))

    x = F.hardswish(unit(x, "", "conv_stem", "bn1", 2))
    x = gated(unit(x, "blocks.0.0.", "conv_dw", "bn1", 2).relu(), "blocks.0.0.")
    x = unit(x, "blocks.0.0.", "conv_pw", "bn2")
    for block in sorted(key[:11] for key in state if key.endswith("conv_pwl.weight")):
        activate = F.relu if block.startswith("blocks.1") else F.hardswish
        y = activate(unit(x, block, "conv_pw", "bn1"))
        y = activate(unit(y, block, "conv_dw", "bn2", 1 + block.startswith(HALVING)))
        y = unit(gated(y, block), block, "conv_pwl", "bn3")
        x = x + y if x.shape == y.shape else y
    x = F.adaptive_avg_pool2d(F.hardswish(unit(x, "blocks.5.0.", "conv", "bn1")), 1)
    x = F.hardswish(convolve(x, "conv_head")).flatten(1)
    return F.linear(x, state["classifier.weight"], state["classifier.bias"])
