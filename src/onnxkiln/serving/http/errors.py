"""The HTTP status of each error, and its body."""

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
    def __init__(
        self,
        message: str,
        status: int = HTTPStatus.BAD_REQUEST,
        *,
        field: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.field, self.code = status, field, code


def status_of(error: KilnError) -> int:
    if isinstance(error, HTTPError):
        return int(error.status)
    return _STATUSES.get(type(error), HTTPStatus.BAD_REQUEST).value


def as_http_error(error: Exception) -> HTTPError:
    """What the client is told. The cause of an unforeseen error is for the log alone."""
    if isinstance(error, HTTPError):
        return error
    if isinstance(error, KilnError):
        return HTTPError(str(error), status_of(error))
    return HTTPError(
        f"internal error ({type(error).__name__}). The server's log has the cause",
        HTTPStatus.INTERNAL_SERVER_ERROR,
    )


def error_body(error: HTTPError, path: str) -> dict[str, object]:
    """The error in OpenAI's form under /v1, and in the Open Inference Protocol's elsewhere."""
    if path.split("/")[1:2] != ["v1"]:
        return {"error": str(error)}
    is_ours = error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    kind = "server_error" if is_ours else "invalid_request_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}
    }
