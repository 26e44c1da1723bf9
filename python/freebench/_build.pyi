VERSION: str
OPTIONS: list[tuple[str, str, bool]]
"""Each one's name, its help, and whether it is a switch."""
FORMATS: list[str]
