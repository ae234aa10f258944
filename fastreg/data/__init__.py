"""The user's input as blocks of rows, and the records that all layers share."""
