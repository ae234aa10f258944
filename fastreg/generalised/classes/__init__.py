"""Models of a response of classes: multinomial and ordinal regression."""
