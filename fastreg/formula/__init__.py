"""R's formulas: from text to terms, and from terms and a frame to the parts of a design."""
