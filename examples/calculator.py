"""A calculator for the model to call: --tool examples/calculator.py:calculate

It reads the expression as a syntax tree, and works out only numbers and the operators below, in exact fractions.
"""

import ast
import operator
from decimal import Context, Decimal
from fractions import Fraction

LONGEST, MOST_BITS = 1000, 4000  # of an expression, and of a number in it


def calculate(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, parentheses and + - * / // % **, such as "(12.5 + 3) * 4".

    Returns:
        The result.
    """
    if len(text := str(expression).strip().replace("^", "**")) > LONGEST:
        raise ValueError("The expression is too long.")
    try:
        result = _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("This is not an arithmetic expression.") from None
    except ZeroDivisionError:
        raise ValueError("Division by zero.") from None
    except OverflowError:
        raise ValueError("A number is too large.") from None
    if result.denominator == 1:
        return str(result)
    return format(Context(prec=12).divide(result.numerator, result.denominator).normalize(), "f")


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(number) if type(number) in (int, float):
            value = Decimal(repr(number))  # 0.1 as it is written
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            value = OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            value = OPERATORS[type(sign)](_value(left), _value(right))
        case _:
            raise ValueError("Use only numbers, parentheses and + - * / // % **.")
    if _bits(value := Fraction(value)) > MOST_BITS:
        raise OverflowError
    return value


def _power(base: Fraction, exponent: Fraction) -> Fraction | float:
    if (_bits(base) - 1) * abs(exponent) > MOST_BITS:
        raise OverflowError
    if base < 0 and exponent.denominator != 1:
        raise ValueError("The result is not a real number.")
    return base**exponent


def _bits(number: Fraction) -> int:
    return max(abs(number.numerator), number.denominator).bit_length()


OPERATORS = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
