"""The one exception that the package raises for a model, a daemon or the way between."""


class Error(Exception):
    """`code` is the daemon's error code, or one of those that docs/client.md lists."""

    __module__ = "tensord"

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


def bad_response(fault: str) -> Error:
    return Error(
        "bad_response", f"{fault}; check that the URL leads to tensord, and any proxy on the way"
    )


def printable(text: str) -> str:
    """With whatever a terminal would act on escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
