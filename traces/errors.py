"""The one error that users see. It lives in the lowest folder so that every folder can raise it."""


class WoodstarError(Exception):
    """A fault that the user can mend. Its message is one line that names the cause."""
