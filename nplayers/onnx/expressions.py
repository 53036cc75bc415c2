"""The ONNX formula of an element-wise function, such as "Mul(x, Sigmoid(x))", as nodes."""

import ast

import numpy as np

from nplayers.autograd.backend import Array

from .nodes import OnnxGraph


def evaluate(graph: OnnxGraph, formula: str, x: str, a: float) -> str:
    """Add the nodes of `formula`, for the value `x` and the number `a`, and return their output."""
    names = {"x": x, "a": np.float32(a)}

    def visit(node: ast.expr) -> str | Array:
        match node:
            case ast.Name(id=name):
                return names[name]
            case ast.Call(func=ast.Name(id=operator), args=operands, keywords=keywords):
                attributes = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                return graph.add(operator, *map(visit, operands), **attributes)
        return np.float32(ast.literal_eval(node))

    return str(visit(ast.parse(formula, mode="eval").body))
