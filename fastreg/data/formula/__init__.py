"""R's formulas: from text to terms, and from terms and a frame to the parts of a design."""

from fastreg.data.formula.source import FormulaDesign, FormulaSource, open_formula
from fastreg.data.formula.terms import Formula, Term, Variable

__all__ = ["Formula", "FormulaDesign", "FormulaSource", "Term", "Variable", "open_formula"]
