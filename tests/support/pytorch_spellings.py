"""Lines of PyTorch code, which between them use every name that nplayers shares with it.

Each gives PyTorch's values and gradients here, or, if it starts with `!`, raises. `m` is `torch`,
`t(shape)` a leaf, `c(shape)` a positive constant, and `a(list)` a tensor of that list's type. `x` and
`y` are leaves of (3, 4), `ties` has equal and limiting values, and `s`, `im` and `vol` are batches
of 4 channels with 1, 2 and 3 axes. `run` and `descend` are in the test.
"""

# ruff: noqa: E501

TENSORS = """
x.shape, x.ndim, x.requires_grad, x.is_leaf, (x * 2).is_leaf, x.grad is None, str(x.device)
x.data, x.detach().numpy(), x.dtype.itemsize, x.T, im.T, x[0].T
! x.size(0)
x.sum().item(), x.sum().__float__(), x.sum().__int__(), x[0, 0].__bool__(), x.__len__()
x.sum().__format__(".3f") == f"{x.sum().item():.3f}", x.__hash__() == hash(x), x.detach().__array__()
x.detach() * x, x.clone(), x.T.contiguous(), x.to("cpu"), c(2).requires_grad_().requires_grad
x.cpu(), x.float(), x.double(), (x.detach() * 9).long()
x.detach().requires_grad_(False).requires_grad
(x * y).sum().backward(), x.grad * 1, (x * x).backward(c(3, 4)), x.grad * 1
! (x * x).backward(gradient=c(3, 4))
x.__add__(y), x.__sub__(y[0]), x.__mul__(2), x.__truediv__(y), x.__neg__(), x.__abs__()
x.__radd__(1), x.__rsub__(1), x.__rmul__(2), x.__rtruediv__(2), x.__rpow__(2), x.abs().__pow__(y)
x.__matmul__(y.T), x.__rmatmul__(c(4, 3)), x @ y[0], x[0] @ y[0], im @ t(6, 2)
ties.__lt__(0), ties.__le__(0), ties.__gt__(1), ties.__ge__(1), ties.__eq__(0), ties.__ne__(0)
(x > 0).__and__(y > 0), (x > 0).__or__(y > 0), (x > 0).__invert__(), (x > 0) + (y > 0)
(x * 1).__iadd__(y), (x * 1).__isub__(y), (x * 1).__imul__(2), (x * 1).__itruediv__(2)
(x * 1).__ipow__(1), (x > 0).__iand__(y > 0), (x > 0).__ior__(y > 0)
(z := x * 1).__setitem__(0, y[1]), z.__getitem__(slice(2))
a([1, 2]) / 2, a([1, 2]) * 0.5, a([1, 2]) * x[0, :2], 2 ** a([1, 2]), 0.5 ** a([1, 2]), (x > 0) * x
pixels.sigmoid(), pixels.tanh(), (pixels + 1).log(), pixels.sqrt(), pixels.sum() - 1000, pixels / 255
a([1, 2]).exp(), a([1, 2]).erf(), a([-1, 2]).abs(), (x > 0).sum(), (x > 0).sum(1), (x > 0).exp()
x[1], x[-1, 2], x[:, None, 1::2], x[..., 0], x[[0, 0, 2]], x[a([2, 0]), a([1, 1])], x[x > 0]
im[0, :, [1, 2]], im[:, 1, :, [0, 3]], im[[1, 0], :, 2], im[1, ..., a([1, 2, 2])], im[0, None, :, [1]]
im[0, :, im[0, 0] > 0], im[a(1), :, [1, 2]], im[[0, 1], :, [1, 2]], x[a(1)], x[True], list(x)
! x[a([1, 0, 1]).to(dtype=pixels.dtype)]
x.abs(), x.exp(), x.abs().log(), x.abs().sqrt(), x.tanh(), x.sigmoid(), x.erf(), ties.abs()
x.pow(2), x.abs().pow(y), x.pow(exponent=3), ties.pow(0), ties.pow(1)
x.clip(-0.5, 0.5), x.clamp(min=0), x.clamp(max=0.1), x.clamp(1, -1), x.clamp(c(1)), a([1, 5]).clamp(2, 3)
ties.clamp(0, 1), ties.clip(min=0)
! x.clamp(max=t(1))
! x.clamp(min=c(4))
x.sum(), x.sum(1), x.sum(-1, True), x.sum(dim=(0, 1), keepdim=True), x.sum(axis=0), x.sum([0])
x.mean(), x.mean(0), x.mean(1, True), im.mean(dim=[2, 3], keepdim=True), x.mean(axis=1, keepdims=True)
! x.sum(())
! x.mean(dim=[])
ties.max(), ties.max(0), ties.max(1), ties.max(dim=1)[0], ties.max(-1, True), ties.max(1, keepdim=True)
ties.min(), ties.min(0), ties.min(1).values, ties.min(dim=1).indices, ties.min(-1, True), x[0].min(0)
! x.max(y)
! x.min(a(1))
ties.amax(), ties.amax(1), ties.amax((0, 1), True), ties.amin(), ties.amin(dim=0, keepdim=True)
ties.argmax(), ties.argmax(1), ties.argmax(0, True), ties.argmax(dim=-1), x.argmax(keepdim=True)
x.var(), x.var(False), x.var(True), x.var(0), x.var(1, False), x.var(1, True, True), x.var((0, 1))
x.var(unbiased=False), x.var(dim=1, correction=0), x.var(1, correction=2, keepdim=True)
x.reshape(4, 3), x.reshape((2, -1)), x.reshape([12]), x.reshape(-1), x.view(y.T.shape), x.view(2, 6)
x.transpose(0, 1), x.transpose(1, 0), x.transpose(0, 0), im.transpose(-1, 1), x.transpose(dim0=0, dim1=1)
x.permute(0, 1), x.permute(1, 0), im.permute((0, 2, -1, 1)), x.permute(dims=[1, 0]), im.swapaxes(1, 3)
im.flatten(), im.flatten(1), im.flatten(1, 2), im.flatten(start_dim=-2), im.flatten(end_dim=1)
x[None, :1].squeeze(), x[None, :1].squeeze(0), x.squeeze(1), x[None, :1].squeeze(dim=(0, 1))
x.unsqueeze(0), x.unsqueeze(-1), x.unsqueeze(dim=1)
x[:1].expand(2, 4), x.expand(2, -1, -1), x[:, :1].expand((3, 5)), x[0].expand_as(y)
x.split(2), x.split(3, 1), x.split([1, 3], dim=1), x.chunk(2), x.chunk(3, 1), x.chunk(chunks=5, dim=-1)
"""

FUNCTIONS = """
m.Tensor([1.5, 2.5]) * 2, nn.Parameter(c(2)).requires_grad, nn.Parameter(c(2), False).requires_grad
nn.Buffer(c(2)).requires_grad, nn.Buffer(c(2), persistent=False) * 2
m.cat([x, y]), m.cat((x, y), 1), m.cat([x, y], dim=-1), m.cat([x, x > 0], axis=1), m.cat(tensors=[x])
m.stack([x, y]), m.stack((x, y), 2), m.stack([x, y], dim=-1), m.stack([x.sum(), y.sum()])
m.where(x > 0, x, y), m.where(x > 0, 1.0, y[0]), m.where(x > 0, 1, 0), m.where(x > 0, a(1), 0.5)
! m.where(x > 0)
m.maximum(x, y), m.maximum(ties, ties * 0), m.minimum(x, y[0]), m.minimum(ties, a(1))
m.einsum("ij,kj->ik", x, y), m.einsum("ij->j", x), m.einsum("ij,kj", x, y), m.einsum("...i,i", x, y[0])
! m.einsum("ij,kj->ik", [x, y])
m.set_num_threads(n := m.get_num_threads()), m.get_num_threads() == n
m.no_grad()(lambda: (x * 2).requires_grad)()
[(m.manual_seed(3), nn.Linear(2, 2).weight)[1].detach() for _ in "ab"][0].shape
autograd.grad((x * y).sum(), [x, y]), autograd.grad(x * x, [x], c(3, 4))
autograd.grad((x * x).sum(), x), autograd.grad((x * y).sum(), iter([x, y]))
autograd.gradcheck(lambda z: z.tanh(), x)
(x * y).sum().backward(), utils.clip_grad_norm_([x, y], 0.5), x.grad * 1
(x * y).sum().backward(), utils.clip_grad_norm_(x, max_norm=0.1, norm_type="inf"), x.grad * 1
F.relu(ties), F.relu6(ties * 6), F.hardtanh(ties), F.hardtanh(x, -0.2, max_val=0.4), F.relu(x * 1, True)
F.leaky_relu(ties), F.leaky_relu(x, 0.3), F.leaky_relu(x, negative_slope=-2.0)
F.prelu(ties, t(1)), F.prelu(im, t(4)), F.prelu(x, weight=t(4))
F.sigmoid(x), F.tanh(x), F.silu(x), F.mish(x), F.gelu(x), F.gelu(x, approximate="tanh")
F.hardsigmoid(ties * 3), F.hardswish(ties * 3), F.hardsigmoid(x * 3), F.hardswish(x * 3)
F.elu(ties), F.elu(x, 0.5), F.elu(ties, alpha=2.0), F.softplus(x * 20), F.softplus(x, beta=0.5)
! F.softplus(x, 1, 0.5)
F.softmax(x), F.softmax(x[0]), F.softmax(im), F.softmax(s, 2), F.softmax(x, dim=0)
F.log_softmax(x), F.log_softmax(im), F.log_softmax(s, -1), F.log_softmax(x, dim=0)
! F.softmax(s)
F.dropout(x, 0.5, False), F.dropout(x, 0.0), F.dropout(x, p=1.0), F.dropout(x, training=False)
F.linear(x, y), F.linear(s, t(2, 7), t(2)), F.linear(x, weight=y, bias=t(3))
! F.linear(x, y[0])
F.conv1d(s, t(2, 4, 3)), F.conv1d(s, t(6, 2, 2), t(6), 2, 1, 2, 2), F.conv1d(s, t(2, 4, 4), padding="same")
F.conv2d(im, t(2, 4, 3, 2), None, (2, 1), (0, 1)), F.conv2d(im, t(4, 1, 2, 2), dilation=2, groups=4)
F.conv3d(vol, t(2, 4, 2, 2, 2), t(2), 2, 1), F.conv3d(vol, t(2, 4, 1, 2, 3), padding="valid")
! F.conv2d(im[0], t(2, 4, 3, 3))
F.conv_transpose1d(s, t(4, 3, 3), t(6), 3, 1, 2, 2, 2), F.conv_transpose1d(s, t(4, 1, 2))
F.conv_transpose2d(im, t(4, 2, 3, 2), stride=2, padding=1, output_padding=(1, 0))
F.conv_transpose3d(vol, t(4, 2, 2, 2, 2), t(2), (1, 2, 1))
F.avg_pool1d(s, 2), F.avg_pool1d(s, 3, 2, 1, True, False), F.avg_pool1d(s, 2, ceil_mode=True)
F.avg_pool2d(im, (2, 3)), F.avg_pool2d(im, 3, 2, 1, True), F.avg_pool2d(im, im.shape[2:])
F.avg_pool3d(vol, 2), F.avg_pool3d(vol, kernel_size=2, stride=1, padding=1, count_include_pad=False)
! F.avg_pool2d(im, 2, 2, 0, False, True, 3)
F.max_pool1d(s, 2), F.max_pool1d(s, 2, 2, 1, 2, True), F.max_pool1d(ties[None], 2)
F.max_pool2d(im, 2), F.max_pool2d(im, 3, 2, 1, ceil_mode=True), F.max_pool2d(ties[None, None], 2, 1)
F.max_pool3d(vol, 2), F.max_pool3d(vol, (1, 2, 2), stride=1, dilation=(1, 2, 1))
! F.max_pool2d(im, 2, return_indices=True)
! F.max_pool2d(im[0], 2)
F.adaptive_avg_pool1d(s, 3), F.adaptive_avg_pool2d(im, (None, 4)), F.adaptive_avg_pool3d(vol, 2)
F.adaptive_max_pool1d(s, 9), F.adaptive_max_pool2d(im, output_size=4), F.adaptive_max_pool3d(vol, 2)
F.adaptive_max_pool2d(ties[None, None], 1), F.adaptive_max_pool2d(ties[None, None], (2, 3))
F.batch_norm(im, c(4), c(4) * 2), F.batch_norm(x, None, None, t(4), t(4), True, eps=0.1)
F.batch_norm(s, mean := c(4), variance := c(4), training=True, momentum=0.3), mean, variance
F.layer_norm(im, (5, 6)), F.layer_norm(x, [4], t(4), t(4), 0.1), F.layer_norm(s, (7,), bias=t(7))
F.group_norm(im, 2), F.group_norm(s, 4, t(4), t(4), 0.1), F.group_norm(x, num_groups=1)
F.pad(x, (1, 2)), F.pad(x, (1, -1, -1, 2), value=3.0), F.pad(im, [0, 1, 2, 0, 1, 1], "constant", -1)
[F.pad(s, (b, e), "circular") for b in range(-2, 4) for e in range(-2, 4)]
[F.pad(s, (b, e), mode) for b in range(-3, 7) for e in range(-3, 7) for mode in ("reflect", "replicate")]
F.pad(im, (-1, 2, 2, -1), mode="circular"), F.pad(vol, (1, 0, 0, 1, 1, 1), "reflect")
[F.interpolate(z, scale_factor=k) for z in (s, im, vol) for k in (0.5, 0.7, 1.5, 2, 3.1)]
[F.interpolate(z.detach(), scale_factor=k) for z in (s, im, vol) for k in (1.1, 2.05, 2.1)]
[F.interpolate(im, scale_factor=k) for k in ((1.1, 2.05), (2.1, 0.7), (2.05, 3.0), (1.15, 1.5))]
[F.interpolate(t(1, 1, n, n), scale_factor=k) for n in (14, 19) for k in (1.01, 2.01, 2.05)]
[F.interpolate(c(1, 1, n, n), scale_factor=k) for n in (32, 33, 70) for k in (1.01, 2.01, 2.05)]
[F.interpolate(z, n) for z in (s, im, vol) for n in (1, 3, 6, 10, 19)], F.interpolate(im, size=(7, 4))
[F.interpolate(s, None, k, "linear", ends) for k in (0.2, 0.7, 1.1, 2.05) for ends in (None, True)]
[F.interpolate(im, None, k, "bilinear", e) for k in (0.7, 1.1, (1.1, 2.05), 2) for e in (None, True)]
[F.interpolate(vol, None, k, "trilinear") for k in (0.7, 1.1, (1.1, 2.05, 1))]
F.interpolate(im, (1, 9), mode="bilinear", align_corners=True), F.interpolate(vol, 4, mode="trilinear")
! F.interpolate(im, 9, mode="bicubic")
F.cross_entropy(x, labels), F.cross_entropy(x, labels, reduction="none", label_smoothing=0.2)
F.cross_entropy(x, labels, weight=c(4), label_smoothing=0.1), F.cross_entropy(x, labels, reduction="sum")
F.cross_entropy(x, labels, c(4)), F.cross_entropy(input=x, target=a([0, -100, 1]))
F.cross_entropy(x, F.softmax(y, 1)), F.cross_entropy(s, F.softmax(t(2, 4, 7), 1), c(4), label_smoothing=0.2)
F.cross_entropy(im, c(2, 4, 5, 6).argmax(1)), F.cross_entropy(s, c(2, 4, 7).argmax(1), reduction="none")
! F.cross_entropy(x, labels, None, False)
F.mse_loss(x, y), F.mse_loss(x, target=y, reduction="none"), F.l1_loss(ties, ties.detach() * 0)
F.l1_loss(input=x, target=y, reduction="sum")
! F.mse_loss(x, y[0])
! F.l1_loss(x, y, False)
F.binary_cross_entropy_with_logits(ties, y.sigmoid(), weight=c(3, 1), pos_weight=c(4))
F.binary_cross_entropy_with_logits(x * 50, y.sigmoid(), reduction="none")
F.binary_cross_entropy_with_logits(x, y.sigmoid(), c(4))
"""

LAYERS = """
run(nn.GRU(7, 3), s), run(nn.GRU(4, 2, 2, False, True, 0, True), x), run(nn.LSTM(7, 2, batch_first=True), s)
! nn.LSTM(7, 3, proj_size=2).state_dict()["weight_hr_l0"]
run(nn.Linear(4, 2), x), run(nn.Linear(7, 3, False), s), run(nn.Linear(in_features=4, out_features=1), x)
run(nn.Conv1d(4, 6, 3, 2, 1, 2, 2, False, "circular"), s), run(nn.Conv1d(4, 2, 4, padding="same"), s)
run(nn.Conv2d(4, 2, (3, 2), (2, 1), 1), im), run(nn.Conv2d(4, 4, 3, padding=2, padding_mode="reflect"), im)
run(nn.Conv3d(4, 2, 2, padding="same", padding_mode="replicate"), vol)
run(nn.ConvTranspose1d(4, 6, 3, 3, 1, 2, 2, True, 2), s), run(nn.ConvTranspose3d(4, 2, 2, 2), vol)
run(nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, bias=False), im)
! nn.ConvTranspose2d(4, 2, 3, 2)(c(1, 4, 2, 2).to(dtype=nn.Linear(1, 1).weight.dtype), output_size=(6, 6))
run(nn.AvgPool1d(3, 2, 1, True, False), s), run(nn.AvgPool2d(2), im), run(nn.AvgPool3d(2, stride=1), vol)
run(nn.MaxPool1d(2, 2, 1, 2), s), run(nn.MaxPool2d(2, ceil_mode=True), im), run(nn.MaxPool3d(2), vol)
! nn.MaxPool2d(2, 2, 0, 1, True)(im)
run(nn.AdaptiveAvgPool1d(3), s), run(nn.AdaptiveAvgPool2d((2, None)), im), run(nn.AdaptiveAvgPool3d(1), vol)
run(nn.AdaptiveMaxPool1d(3), s), run(nn.AdaptiveMaxPool2d((2, 4)), im), run(nn.AdaptiveMaxPool3d(2), vol)
run(nn.ZeroPad1d((1, -2)), s), run(nn.ZeroPad2d((1, 2, 0, 3)), im), run(nn.ZeroPad3d(1), vol)
run(nn.BatchNorm1d(4), x), run(nn.BatchNorm1d(4, 0.1, None), s), run(nn.BatchNorm3d(4, affine=False), vol)
run(nn.BatchNorm2d(4, momentum=0.3), im), run(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(True)), im)
! nn.BatchNorm2d(4, track_running_stats=False)
run(nn.LayerNorm(4), x), run(nn.LayerNorm((5, 6), 0.1, False), im), run(nn.LayerNorm([7], bias=False), s)
run(nn.GroupNorm(2, 4), im), run(nn.GroupNorm(4, 4, 0.1, False), s)
run(nn.Flatten(), im), run(nn.Flatten(2), vol), run(nn.Flatten(1, -2), im), run(nn.Identity(), x)
! nn.Flatten(0)(x)
run(nn.Unflatten(1, (2, 2)), im), run(nn.Unflatten(dim=-1, unflattened_size=[-1, 3]), im)
run(nn.Dropout(0), x), run(nn.Dropout(p=1.0), x), nn.Dropout().eval()(x)
run(nn.Dropout2d(0), im), run(nn.Dropout2d(p=1.0), s), F.dropout2d(im, 0.5, False), F.dropout2d(im, p=1.0)
run(nn.Embedding(7, 2), labels), run(nn.Embedding(7, 3, -1), labels[None]), F.embedding(labels, t(4, 2), 0)
! nn.Embedding(4, 2, max_norm=1.0)
(n := nn.BatchNorm1d(4).cpu()).zero_grad(set_to_none=True), list(n.buffers()), [k for k, _ in n.named_buffers()]
run(n := nn.Linear(4, 2), x)[0].sum().backward(), n.zero_grad(set_to_none=False), n.bias.grad * 1
(x * y).sum().backward(), optim.SGD([x]).zero_grad(False), x.grad * 1, optim.SGD([y]).zero_grad(set_to_none=True), y.grad is None
run(nn.Upsample(9), s), run(nn.Upsample(scale_factor=2), im), run(nn.Upsample((7, 9), None, "bilinear", True), im)
run(nn.ReLU(), ties), run(nn.ReLU6(), ties * 6), run(nn.LeakyReLU(), ties), run(nn.LeakyReLU(0.2), x)
run(nn.PReLU(), ties), run(nn.PReLU(4, 0.1), im), nn.PReLU(init=0.5).weight.data
run(nn.Hardtanh(), ties), run(nn.Hardtanh(0, 0.5), x), run(nn.Hardswish(), x), run(nn.Hardsigmoid(), x)
run(nn.Sigmoid(), x), run(nn.Tanh(), x), run(nn.SiLU(), x), run(nn.GELU(), x), run(nn.GELU("tanh"), x)
run(nn.Softmax(), x), run(nn.Softmax(-1), s), run(nn.LogSoftmax(), im), run(nn.LogSoftmax(dim=0), x)
run(nn.Sequential(nn.Linear(4, 3), nn.Tanh()).append(nn.Linear(3, 2))[:2], x)
run(type("Own", (nn.Module,), {"__module__": "own", "forward": lambda self, z: z * 2})(), x)
nn.CrossEntropyLoss()(x, labels), nn.CrossEntropyLoss(c(4), reduction="sum", label_smoothing=0.1)(x, labels)
nn.CrossEntropyLoss(ignore_index=0)(x, labels)
nn.MSELoss()(x, y), nn.MSELoss(reduction="none")(x, y), nn.L1Loss()(x, y), nn.L1Loss(reduction="sum")(x, y)
! nn.MSELoss(False)(x, y)
nn.BCEWithLogitsLoss()(x, y.sigmoid()), nn.BCEWithLogitsLoss(c(4), pos_weight=c(4))(x, y.sigmoid())
"""

OPTIMIZERS = """
descend(optim.SGD([x, y])), descend(optim.SGD([x], 0.1, 0.9, 0.2, 0.01))
descend(optim.SGD([{"params": [x]}, {"params": y, "lr": 0.2}], lr=0.1, momentum=0.5, nesterov=True))
descend(o := optim.SGD([x], 0.1, dampening=0.5)), o.param_groups[0].update(momentum=0.9), descend(o)
descend(optim.Adam([x])), descend(optim.Adam([y], 0.1, (0.5, 0.6), 0.01, 0.1, True))
descend(optim.AdamW([x])), descend(optim.AdamW([y], lr=0.1, betas=(0.5, 0.6), amsgrad=True))
descend(optim.RMSprop([x])), descend(optim.RMSprop([y], 0.1, 0.8, 0.01, 0.1, 0.5, True))
descend(optim.Muon([x], 1e-9)), descend(optim.Muon([y], 1e-9, 1e8, 0.5, False))
! optim.SGD([x], 0.1, maximize=True)
! optim.Adam([x]).step(lambda: x.sum())
isinstance(optim.SGD([x]), optim.Optimizer), issubclass(lr.LinearLR, lr.LRScheduler)
descend(o := optim.SGD([x], 0.1), lr.LinearLR(o)), descend(o := optim.SGD([y], 0.1), lr.LinearLR(o, 1, 0, 4))
descend(o := optim.SGD([x], 0.1), lr.CosineAnnealingLR(o, 3, 0.01))
descend(o := optim.SGD([x], 0.1), lr.LinearLR(o, 0.5, total_iters=3), lr.CosineAnnealingLR(o, T_max=9))
descend(o := optim.SGD([x], 0.1), lr.CosineAnnealingLR(o, 20)), descend(o, lr.LinearLR(o, 1, 0.1))
descend(o := optim.SGD([x], 0.1), lr.LinearLR(o, 1, 0.5)), descend(o, lr.CosineAnnealingLR(o, 20, 0.01))
descend(o := optim.SGD([x], 0.1), lr.OneCycleLR(o, 0.5, 10))
descend(o := optim.Adam([x]), lr.OneCycleLR(o, [0.1], epochs=2, steps_per_epoch=5, anneal_strategy="linear"))
descend(o := optim.SGD([x], 0.1), lr.OneCycleLR(o, 0.5, 10, None, None, 0.5, "cos", False, 0.8, 0.9, 5, 9))
! lr.OneCycleLR(optim.SGD([x], 0.1), 0.5, 10, three_phase=True)
descend(o := optim.SGD([x], 0.1), plateau=lr.ReduceLROnPlateau(o, patience=1, cooldown=1))
descend(o := optim.SGD([x], 0.1), plateau=lr.ReduceLROnPlateau(o, "max", 0.5, 0, 0.1, "abs", 0, 0.02))
"""

LINES = [
    line for part in (TENSORS, FUNCTIONS, LAYERS, OPTIMIZERS) for line in part.strip().split("\n")
]
