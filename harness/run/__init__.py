"""Takes a case onto ranks, and its result back."""
