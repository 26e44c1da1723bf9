"""The top floor: one tool each. They import the two floors below, and never each other."""
