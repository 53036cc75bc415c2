"""Images of discs and bars with their masks, and a small U-Net."""

import numpy as np

import nplayers as nl
import nplayers.functional as F

CLASSES = ["ground", "disc", "bar"]


def scenes(count, seed=0, side=16):
    """Noisy uint8 images of (1, side, side). The two shapes are equally bright."""
    rng, (rows, columns) = np.random.default_rng(seed), np.indices((side, side))
    y, x, place = rng.integers(3, side - 3, (3, count, 1, 1))
    masks = np.where((rows - y) ** 2 + (columns - x) ** 2 <= 9, 1, 2 * (columns == place))
    images = 40 + 150 * (masks > 0) + rng.integers(-30, 30, masks.shape)
    return images[:, None].astype(np.uint8), masks.astype(np.uint8)


def u_net(nn=nl, cat=nl.cat, pool=F.max_pool2d, classes=3):
    """In nplayers, or with PyTorch's names, in PyTorch."""

    def block(inputs, outputs):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.middle, self.up = block(1, 8), block(8, 16), block(24, 8)
            self.grow = nn.Upsample(scale_factor=2, mode="bilinear")
            self.drop, self.head = nn.Dropout2d(0.0), nn.Conv2d(8, classes, 1)

        def forward(self, x):
            fine = self.down(x)
            coarse = self.grow(self.drop(self.middle(pool(fine, 2))))
            return self.head(self.up(cat([fine, coarse], 1)))

    return UNet()
