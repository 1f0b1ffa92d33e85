"""CUDA's status codes, and the two unrelated exceptions that carry them."""

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
NO_DRIVER = 35
NO_DEVICE = 100
INVALID_DEVICE = 101
INVALID_HANDLE = 400
ILLEGAL_STATE = 401
NOT_READY = 600
ILLEGAL_ADDRESS = 700
CAPTURE_UNSUPPORTED = 900
CAPTURE_INVALIDATED = 901

# The runtime's name, the driver's name and the text.
_STATUSES = {
    1: ("InvalidValue", "INVALID_VALUE", "invalid argument"),
    2: ("MemoryAllocation", "OUT_OF_MEMORY", "out of memory"),
    3: ("InitializationError", "NOT_INITIALIZED", "initialization error"),
    35: (
        "InsufficientDriver",
        "UNKNOWN",
        "CUDA driver version is insufficient for CUDA runtime version",
    ),
    100: ("NoDevice", "NO_DEVICE", "no CUDA-capable device is detected"),
    101: ("InvalidDevice", "INVALID_DEVICE", "invalid device ordinal"),
    400: ("InvalidResourceHandle", "INVALID_HANDLE", "invalid resource handle"),
    401: ("IllegalState", "ILLEGAL_STATE", "the operation cannot be performed in this state"),
    600: ("NotReady", "NOT_READY", "device not ready"),
    700: ("IllegalAddress", "ILLEGAL_ADDRESS", "an illegal memory access was encountered"),
    710: ("Assert", "ASSERT", "device-side assert triggered"),
    715: ("IllegalInstruction", "ILLEGAL_INSTRUCTION", "an illegal instruction was encountered"),
    716: ("MisalignedAddress", "MISALIGNED_ADDRESS", "misaligned address"),
    719: ("LaunchFailure", "LAUNCH_FAILED", "unspecified launch failure"),
    900: (
        "StreamCaptureUnsupported",
        "STREAM_CAPTURE_UNSUPPORTED",
        "operation not permitted when stream is capturing",
    ),
    901: (
        "StreamCaptureInvalidated",
        "STREAM_CAPTURE_INVALIDATED",
        "operation failed due to a previous error during capture",
    ),
}
_UNKNOWN = ("Unknown", "UNKNOWN", "unknown error")


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        name, _, text = _STATUSES.get(status, _UNKNOWN)
        super().__init__(f"cudaError{name}: {text}")
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


class CUDADriverError(RuntimeError):
    def __init__(self, status):
        _, name, text = _STATUSES.get(status, _UNKNOWN)
        super().__init__(f"CUDA_ERROR_{name}: {text}")
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)


class Trap(Exception):
    """Raised by running work to take its GPU down."""

    def __init__(self, status):
        self.status = status
