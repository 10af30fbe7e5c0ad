"""The HTTP status of each error."""

from http import HTTPStatus

from onnxkiln.base.errors import Cancelled, DeviceError, KilnError
from onnxkiln.runtime.batching.queue import QueueFull

_STATUSES = {
    QueueFull: HTTPStatus.SERVICE_UNAVAILABLE,
    Cancelled: HTTPStatus.GATEWAY_TIMEOUT,
    DeviceError: HTTPStatus.INTERNAL_SERVER_ERROR,
}


class HTTPError(KilnError):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: KilnError) -> HTTPStatus:
    if isinstance(error, HTTPError):
        return error.status
    return _STATUSES.get(type(error), HTTPStatus.BAD_REQUEST)
