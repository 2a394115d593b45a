class UserError(Exception):
    """Something that the user can fix. The command prints it without a traceback."""
