"""Networks through both of PyTorch's exporters."""

import pytest

from tests.support.onnx_files import assert_imports
from tests.support.torch_export import export, torch

nn, F = torch.nn, torch.nn.functional


class Varied(nn.Module):
    """The habits of ResNets, MobileNets, ShuffleNets, ConvNeXts and Inceptions in one network."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            *(nn.Conv2d(3, 8, 4, padding="same"), nn.BatchNorm2d(8), nn.Hardswish()),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            *(nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect"), nn.ReLU6()),
            *(nn.GroupNorm(2, 8), nn.SiLU(), nn.InstanceNorm2d(8, affine=True), nn.PReLU(8)),
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.mixer = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())
        self.head = nn.Sequential(
            *(nn.Dropout(), nn.Linear(56, 6), nn.BatchNorm1d(6), nn.LeakyReLU(), nn.Linear(6, 4))
        )

    def forward(self, x):
        x = self.stem(x)
        left, right = (x * self.gate(x)).chunk(2, dim=1)
        x = torch.cat([F.avg_pool2d(right, 3, 1, 1), left.tanh()], 1)
        n, c, h, w = x.shape
        x = x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)
        x = x + self.mixer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 2, 2))
        peaks = x[:, 2:10].amax((2, 3), keepdim=True).squeeze(-1).squeeze(-1)
        x = torch.cat([F.avg_pool2d(x, 2).view(x.size(0), -1), F.normalize(peaks)], 1)
        return F.log_softmax(self.head(x), dim=1)


@pytest.mark.parametrize(
    ("dynamo", "free", "opset"),
    [
        (False, False, 11),
        (False, True, 11),
        (False, True, 14),
        (False, True, 20),
        (True, True, None),
    ],
)
def test_exporters(dynamo, free, opset, tmp_path):
    torch.manual_seed(0)
    model = Varied()
    model(torch.randn(8, 3, 16, 16))  # So that BatchNorm has statistics.
    assert_imports(export(model, (3, 16, 16), tmp_path / "model.onnx", dynamo, free, opset))
