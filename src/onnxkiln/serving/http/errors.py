"""The HTTP status of each error."""

from http import HTTPStatus

from onnxkiln.base.errors import Cancelled, DeviceError, KilnError
from onnxkiln.scheduling.scheduler import QueueFull

CLIENT_CLOSED = 499  # As in nginx. No client sees it, but the metrics count it.

_STATUSES = {
    QueueFull: HTTPStatus.SERVICE_UNAVAILABLE,
    Cancelled: HTTPStatus.GATEWAY_TIMEOUT,
    DeviceError: HTTPStatus.INTERNAL_SERVER_ERROR,
}


class HTTPError(KilnError):
    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: KilnError) -> int:
    if isinstance(error, HTTPError):
        return int(error.status)
    return _STATUSES.get(type(error), HTTPStatus.BAD_REQUEST).value
