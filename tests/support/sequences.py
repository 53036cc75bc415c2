"""Models around a GRU or an LSTM, written as people write them, for nplayers and for PyTorch."""

import numpy as np

import nplayers as nl

FEATURES, HIDDEN = 3, 20


class Outputs(nl.Module):
    """A recurrent layer's output at each step, with the batch first."""

    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        if self.layer.batch_first:
            return self.layer(x)[0]
        return self.layer(x.transpose(0, 1))[0].transpose(0, 1)


def _final(state):
    return state[0] if isinstance(state, tuple) else state


def _states(net, make):
    return (make(), make()) if net.kind == "LSTM" else make()


def _last_step(net, x):
    return net.rnn(x)[0][:, -1]


def _every_step(net, x):
    return net.rnn(x)[0]


def _last_layer(net, x):
    return _final(net.rnn(x)[1])[-1]


def _both_directions(net, x):
    h = _final(net.rnn(x)[1])
    return net.m.cat([h[-2], h[-1]], 1)


def _all_states(net, x):
    state = net.rnn(x)[1]
    state = net.m.cat(state, 2) if net.kind == "LSTM" else net.m.cat([state, state], 2)
    return state.permute(1, 0, 2).reshape(x.shape[0], 2, -1).sum(1)


def _time_first(net, x):
    output = net.rnn(x.permute(1, 0, 2))[0]
    return output[-1] + output.mean(0) + (net.m.tanh(output) if net.is_torch else output.tanh())[1]


def _zero_state(net, x):
    zeros = net.m.zeros if net.is_torch else np.zeros
    return net.rnn(x, _states(net, lambda: zeros((2, x.shape[0], HIDDEN))))[0][:, -1, :]


def _learnt_state(net, x):
    first = _states(net, lambda: net.first.expand(-1, x.shape[0], -1).contiguous())
    return _final(net.rnn(x, first)[1]).squeeze(0)


def _after_convolution(net, x):
    return net.rnn(net.conv(x.transpose(1, 2)).transpose(1, 2))[0][:, -1]


def _encoder_and_decoder(net, x):
    return net.rnn(x * 2, net.rnn(x)[1])[0]


# Each with its layer's options, and the width of what it gives the head, in hidden sizes.
STYLES = {
    "last step": (_last_step, {}, 1),
    "last step of both directions": (_last_step, {"bidirectional": True, "num_layers": 2}, 2),
    "every step": (_every_step, {"bidirectional": True, "bias": False}, 2),
    "last layer": (_last_layer, {"num_layers": 2, "dropout": 0.5}, 1),
    "both directions": (_both_directions, {"bidirectional": True, "num_layers": 2}, 2),
    "all states": (_all_states, {"num_layers": 2}, 2),
    "time first": (_time_first, {"batch_first": False}, 1),
    "zero state": (_zero_state, {"num_layers": 2}, 1),
    "learnt state": (_learnt_state, {}, 1),
    "after a convolution": (_after_convolution, {}, 1),
    "encoder and decoder": (_encoder_and_decoder, {}, 1),
}


def sequence_model(kind, style, library=nl):
    """One of the `STYLES` around a "GRU" or an "LSTM", for samples of (steps, FEATURES)."""
    is_torch, (middle, options, width) = library is not nl, STYLES[style]
    nn = library.nn if is_torch else nl

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.kind, self.is_torch = kind, is_torch
            self.rnn = getattr(nn, kind)(FEATURES, HIDDEN, **{"batch_first": True} | options)
            self.head = nn.Linear(width * HIDDEN, 4)
            if middle is _after_convolution:
                self.conv = nn.Conv1d(FEATURES, FEATURES, 3, stride=2)
            if middle is _learnt_state:
                first = np.linspace(-1, 1, HIDDEN, dtype=np.float32)[None, None]
                self.first = nn.Parameter(library.tensor(first) if is_torch else first)

        @property
        def m(self):
            return library

        def forward(self, x):
            return self.head(middle(self, x))

    library.manual_seed(0)
    return Net()
