import pytest

from tests.support.browser import chromium, need_wasm


@pytest.fixture(scope="package", autouse=True)
def wasm_compiler():
    need_wasm()


@pytest.fixture(scope="module")
def browser():
    yield from chromium()
