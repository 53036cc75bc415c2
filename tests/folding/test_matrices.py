"""α, M and Q of a model's or a program's blocks."""

from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.folding import respro_blocks
from tests.support.checks import assert_close
from tests.support.statistics import used

SHAPE = (2, 18, 20)


def by_hand(block, batch):
    x = block.inputs(batch)
    o = np.linalg.norm(x, axis=1) + (x @ block.Q * x).sum(axis=1) + x @ block.q + block.k
    return (x @ block.M.T + block.m) / o[:, None] + block.b


def network(rng, *front):
    nl.manual_seed(0)
    model = nl.Sequential(
        *front,
        *(nl.Conv2d(2, 4, 3, padding=1), nl.ReSPro(), nl.Conv2d(4, 4, 3), nl.ReSPro(1.5)),
        *(nl.Rescale(), nl.AvgPool2d(2), nl.Flatten(), nl.Linear(4 * 8 * 9, 3)),
    )
    return used(model, SHAPE, rng)


def test_they_rebuild_the_output_from_a_model_and_from_each_form_of_a_file(rng, tmp_path):
    model, x = network(rng, nl.Normalize(0.5, 2)), rng.random((4, *SHAPE))
    (own,) = respro_blocks(model, SHAPE)
    assert own.alphas == pytest.approx([np.abs(model[1].weight.data).sum((0, 2, 3)).max(), 1.5])
    assert_close(by_hand(own, x), model(x).data)
    assert (own.Q != own.Q.T).nnz == 0
    for strategy in ("layers", "collapse"):
        nl.fold(model, SHAPE, strategy=strategy, tolerance=1e-12).save(tmp_path / "model.h5")
        for target in ("numpy", "c", "microcontroller"):
            (block,) = respro_blocks(nl.load(tmp_path / "model.h5").tuned_for(target))
            assert block.alphas == pytest.approx(own.alphas)
            assert_close(by_hand(block, x), model(x).data)
            assert_close(block.Q.toarray(), own.Q.toarray())


def test_they_are_the_papers_matrices():
    nl.manual_seed(0)
    layers = [nl.Conv1d(2, 3, 3, bias=False), nl.ReSPro(), nl.Conv1d(3, 2, 2, bias=False)]
    model = nl.ConformalLayers(*layers, nl.ReSPro()).to(dtype=np.float64)
    l_m, l_t = (each.toarray() for each in model.matrices((2, 9)))
    (block,) = respro_blocks(model, (2, 9))
    assert_close(block.M, l_m[:-1, :-1] / l_m[-1, -1])
    assert_close(block.Q.toarray(), l_t[:-1, :-1] / l_m[-1, -1])
    assert not (block.m.any() or block.q.any() or block.k or block.b.any())


def test_a_split_block_is_one_form_again(rng):
    model = network(rng, nl.BatchNorm(2, momentum=None)).to(dtype=np.float32).train()
    x = np.float32(rng.standard_normal((32, *SHAPE)) + 300)
    for _ in range(200):
        model[0](x)
    program = nl.fold(model.eval(), SHAPE, strategy="collapse", tolerance=0)
    assert program.stages[0].kind == "split_block"
    assert_close(by_hand(respro_blocks(program)[0], x), program(x), 1e-3)


def test_each_block_of_a_deep_or_quantized_program_keeps_its_alphas(rng):
    nl.manual_seed(0)
    alphas = np.linspace(0.5, 2, 20).tolist()
    deep = [each for a in alphas for each in (nl.Linear(6, 6, bias=False), nl.ReSPro(a))]
    model = nl.Sequential(*deep, nl.Rescale(), nl.Tanh(), nl.Linear(6, 4), nl.ReSPro(3.0))
    x = rng.standard_normal((64, 6), np.float32)
    model(x)
    for strategy in ("layers", "collapse"):
        program = nl.fold(model, (6,), strategy=strategy)
        for each in (program, nl.quantize(program, x)):
            first, second = respro_blocks(each)
            assert first.alphas == pytest.approx(alphas) and second.alphas == pytest.approx([3])
            assert_close(by_hand(second, x), each(x), 1e-4)


def test_a_file_of_an_earlier_release_has_its_matrices(rng):
    program = nl.load(Path(__file__).parents[1] / "fixtures" / "v1" / "model.h5")
    x = np.float32(rng.random((2, *program.input_shape)))
    kinds = [stage.kind for stage in program.stages]
    before = sum(kind == "block" for kind in kinds[: kinds.index("collapsed")])
    block = respro_blocks(program)[before]
    expected = nl.Program(program.stages[: kinds.index("collapsed") + 1], program.input_shape)(x)
    assert block.alphas is None
    assert_close(by_hand(block, x), expected.reshape(2, -1), 1e-4)


def test_says_what_is_missing():
    assert respro_blocks(nl.Linear(2, 2), (2,)) == []
    with pytest.raises(ValueError, match="input_shape"):
        respro_blocks(nl.ReSPro())
    with pytest.raises(TypeError, match="str"):
        respro_blocks("model.h5")
