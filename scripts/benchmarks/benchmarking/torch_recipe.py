"""A whole run of `cnn-fast`'s recipe in eager PyTorch, written for speed."""

import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from nplayers import datasets, manual_seed, models
from nplayers.layers import Normalize, Sequential
from nplayers.training import Settings
from nplayers.training.initialization import fit_whitening

from . import torch_peer


def train_and_score(settings: Settings, threads: int) -> float:
    """Load the data, train on all of its training set, and return the test accuracy.

    The readers and the first weights are ours, so that both sides start alike.
    """
    torch.set_num_threads(threads)
    torch.manual_seed(settings.seed)
    manual_seed(settings.seed)
    train, test = (
        datasets.load(settings.dataset, settings.data, split=split) for split in ("train", "test")
    )
    mean, deviation = datasets.channel_statistics(train)
    ours = models.build(settings.model, len(train.classes), train.sample_shape, **settings.options)
    fit_whitening(Sequential(Normalize(mean, deviation), ours), train)
    model = torch_peer.build(ours.config(), ours.state_dict())

    def normalised(data: datasets.Dataset) -> Tensor:
        shift, scale = (torch.tensor(each).float().view(-1, 1, 1) for each in (mean, deviation))
        return (torch.tensor(data.images) / 255 - shift) / scale

    fit(model, normalised(train), torch.tensor(train.labels).long(), settings)
    with torch.inference_mode():
        logits = [model.eval()(_channels_last(x)) for x in normalised(test).split(250)]
    return float((torch.cat(logits).argmax(1) == torch.tensor(test.labels)).double().mean())


def fit(model: nn.Module, images: Tensor, labels: Tensor, settings: Settings) -> None:
    """Train with a rate that falls linearly to 0."""
    rules = optimisers(model, settings)
    steps = settings.epochs * (len(images) // settings.batch_size)
    schedules = [torch.optim.lr_scheduler.LinearLR(rule, 1.0, 0.0, steps) for rule in rules]
    for inputs, rows in _batches(images, settings):
        model.zero_grad()
        logits, smoothing = model(inputs), settings.label_smoothing
        functional.cross_entropy(logits, labels[rows], label_smoothing=smoothing).backward()
        for each in (*rules, *schedules):
            each.step()


def optimisers(model: nn.Module, settings: Settings) -> list[torch.optim.Optimizer]:
    """Muon for the filters, and SGD for the head and BatchNorm's biases."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.weight.requires_grad_(False)
    learnt = [each for each in model.parameters() if each.requires_grad]
    biases, (head,), filters = ([each for each in learnt if each.ndim == n] for n in (1, 2, 4))
    rates = settings.optimizer_options or {}
    shares = (biases, rates["bias_rate"]), ([head], min(1, rates["head_rate"] / head.shape[1]))
    groups = [{"params": own, "lr": settings.lr * share} for own, share in shares]
    sgd, muon = torch.optim.SGD(groups, momentum=0.85, nesterov=True), _Muon(filters, settings.lr)

    def decay(*_: object) -> None:  # SGD's own would pass through the momentum.
        for weight in (*biases, head):
            weight.data *= 1 - muon.param_groups[0]["lr"] * settings.weight_decay

    sgd.register_step_pre_hook(decay)
    return [muon, sgd]


class _Muon(torch.optim.Optimizer):
    """PyTorch's own Muon takes no filters, and works in bfloat16, which few CPUs have."""

    def __init__(self, filters: Iterable[Tensor], lr: float) -> None:
        super().__init__(filters, {"lr": lr, "momentum": 0.6})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            velocity.lerp_(weight.grad, 1 - group["momentum"])
            x = weight.grad.lerp(velocity, group["momentum"]).reshape(len(weight), -1)
            x /= x.norm().clamp(1e-7)
            for _ in range(3):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            weight.mul_(math.sqrt(len(weight)) / weight.norm())
            weight.sub_(x.view(weight.shape), alpha=group["lr"])


def _batches(images: Tensor, settings: Settings) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs and their rows, with reflected shifts, alternating flips and each epoch's scale."""
    (count, _, height, width), crop = images.shape, settings.crop
    padded = functional.pad(images, (crop,) * 4, "reflect")
    shifted = padded.unfold(2, height, 1).unfold(3, width, 1)
    phases, scales = torch.randint(2, (count,)), settings.scales or [1]
    for epoch in range(settings.epochs):
        scale = scales[math.ceil((epoch + 1) * len(scales) / settings.epochs) - 1]
        order = torch.randperm(count).split(settings.batch_size)
        for rows in itertools.islice(order, count // settings.batch_size):
            down, across = torch.randint(2 * crop + 1, (2, len(rows)))
            inputs, mirrored = shifted[rows, :, down, across], phases[rows] == epoch % 2
            inputs[mirrored] = inputs[mirrored].flip(-1)
            if scale != 1:
                size = round(height * scale), round(width * scale)
                inputs = functional.interpolate(inputs, size, mode="bilinear")
            yield _channels_last(inputs), rows


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)
