"""Networks that use one weight several times, and what a program's forms take for its weights."""

import numpy as np

import nplayers as nl
import nplayers.functional as F

WIDTH = 48


class Unrolled(nl.Module):
    """A recurrence by hand, over (N, steps, WIDTH). `step` applies the one `Linear`."""

    def __init__(self, step):
        self.cell, self.norm, self.step = nl.Linear(WIDTH, WIDTH), nl.BatchNorm1d(WIDTH), step
        self.norm.running_var = np.linspace(0.5, 2, WIDTH)

    def forward(self, x):
        h = x[:, 0]
        for t in range(1, x.shape[1]):
            h = self.step(self, h, x[:, t], t)
        return h


STEPS = {
    "plain": lambda m, h, x, t: m.cell(h + x).tanh(),
    "normalized": lambda m, h, x, t: m.norm(m.cell(h + x)).tanh(),
    "scaled after": lambda m, h, x, t: (m.cell(h + x) * (1 + t / 50) + t / 99).tanh(),
    "scaled before": lambda m, h, x, t: m.cell((h + x) / (1 + t / 50)).tanh(),
    "normalized, then scaled": lambda m, h, x, t: (m.norm(m.cell(h + x)) / (1 + t)).tanh(),
    "residual": lambda m, h, x, t: (m.cell(h) + h * 0.9**t + x).tanh(),
    "linear": lambda m, h, x, t: m.cell(h + x),
    "stacked": lambda m, h, x, t: (m.cell(m.cell(h)) if t % 2 else m.cell(h)).tanh() + x,
    "as a matrix": lambda m, h, x, t: F.relu(h @ m.cell.weight.T + x),
}


class Pyramid(nl.Module):
    """One convolution and its BatchNorm at three sizes of (N, 16, 16, 16)."""

    def __init__(self):
        self.conv, self.norm = nl.Conv2d(16, 16, 3, padding=1), nl.BatchNorm2d(16)
        self.norm.running_var = np.linspace(0.5, 2, 16)

    def forward(self, x):
        for _ in range(3):
            x = F.avg_pool2d(F.relu(self.norm(self.conv(x))), 2)
        return x.flatten(1)


class TiedWords(nl.Module):
    """An embedding whose weight also scores the words, at every step and at the last."""

    def __init__(self):
        self.words, self.head = nl.Embedding(100, 24), nl.Linear(24, 100, bias=False)
        self.head.weight = self.words.weight

    def forward(self, x):
        h = self.words(x).tanh()
        return self.head(h).mean(1) + self.head(h[:, -1])
