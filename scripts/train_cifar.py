"""Train `lenet-cl` on CIFAR-10 and fold it: `nplayers train` with those two as its defaults.

python scripts/train_cifar.py --data DIR --epochs 10 --out run
"""

import sys

from nplayers.cli import main

if __name__ == "__main__":
    # lenet-cl is the default for a published set, and a later --dataset overrides this one.
    sys.exit(main(["train", "--dataset", "cifar10", *sys.argv[1:]]))
