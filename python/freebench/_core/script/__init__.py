"""The one way in which a user's script is run: by an interpreter of its own, as `python` would."""


class ScriptError(Exception):
    """The user's script has failed, where it was to be stopped early."""

    def __init__(self, status: int, errors: str) -> None:
        super().__init__(f"the script {'was ended by signal' if status < 0 else 'failed with status'} {abs(status)}")
        self.status, self.errors = status, errors
