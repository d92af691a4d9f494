"""A tool is a function with type hints and a docstring. What it raises, the model reads."""

import ast
import operator
from fractions import Fraction

_OPERATIONS = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.USub: operator.neg, ast.UAdd: operator.pos},
}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers, + - * / and parentheses, such as (3 + 4.5) * 12.
    """
    return f"{float(_value(ast.parse(expression.strip(), mode='eval').body)):.12g}"


def _value(node: ast.expr) -> Fraction:
    """The model's text is never run as code."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
            return _OPERATIONS[type(operation)](_value(left), _value(right))
        case ast.UnaryOp(operation, operand) if type(operation) in _OPERATIONS:
            return _OPERATIONS[type(operation)](_value(operand))
    raise ValueError("only numbers, + - * / and parentheses are allowed")
