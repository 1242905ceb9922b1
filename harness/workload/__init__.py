"""What is trained: a model with its data, its loss and its optimizer. Knows no engine."""
