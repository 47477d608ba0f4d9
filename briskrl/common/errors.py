"""Errors that a user can mend."""


class UserError(Exception):
    """A cause and its mend, shown without a traceback."""


USER_ERRORS: list[type[Exception]] = [UserError]  # and that of each script loaded
