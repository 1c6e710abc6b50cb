"""The tensor maths of flow matching, history and sampling, with no weights or files."""
