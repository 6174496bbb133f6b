"""Errors that the user can correct. Each message names the cause and, if there is one, the remedy."""


class DuplexError(Exception):
    """The base class of every error that duplexrt raises deliberately."""


class ConfigError(DuplexError):
    """The config cannot be read, or has an invalid value."""


class BundleError(DuplexError):
    """A bundle is missing, corrupt or incompatible with the config."""


class AudioError(DuplexError):
    """An audio file or an audio device cannot be used."""


class PictureError(DuplexError):
    """An image, a video or a camera cannot be used."""


class ExportError(DuplexError):
    """A checkpoint cannot be downloaded or read, or its exported graph fails validation."""


class DeviceError(DuplexError):
    """The requested compute device is absent, has failed, or is out of memory."""
