"""The error that carries an HTTP status."""

from http import HTTPStatus

from onnxkiln.base.errors import KilnError


class Refusal(KilnError):
    """A request that the server will not answer."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status
