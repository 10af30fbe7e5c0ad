"""The errors that onnxkiln raises. Each message names the thing, the cause and the way out."""


class KilnError(Exception):
    """The base of every error that onnxkiln raises."""


class ModelError(KilnError):
    """The model cannot be found, read or made sense of."""


class InputError(KilnError):
    """An input, a buffer or an option is not what the model needs."""


class UnsupportedError(KilnError):
    """The model is valid, but the target cannot run it."""


class CheckError(KilnError):
    """A prepared or rewritten model disagrees with its source."""


class DeviceError(KilnError):
    """A required device or provider is missing or does not work."""


class Cancelled(KilnError):
    """The work was cancelled, or ran past its deadline."""
