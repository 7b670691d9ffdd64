"""The project's errors. Each message names the cause and, where there is one, the remedy."""


class EdgePulseError(Exception):
    """Base of every error that edge-pulse raises on purpose."""


class PatchError(EdgePulseError):
    """A patch is damaged, too large, or made for another base."""


class TooLargeError(PatchError):
    """A patch decodes to more than its reader allows."""


class NoMemoryError(PatchError):
    """A patch may be sound, but there is no memory for its result just now."""


class MessageError(EdgePulseError):
    """A message is damaged, oversized, or not signed by whom it should be."""


class OtherKeysError(MessageError):
    """A message may be sound, but was made under keys that its reader does not have."""


class StoreError(EdgePulseError):
    """A fleet or device folder cannot be read or written."""


class DamageError(StoreError):
    """A stored file can be read, but does not hold what was written to it."""


class OutOfMemoryError(EdgePulseError, MemoryError):
    """It is a MemoryError too, for programs that catch one and try again."""


def out_of_memory(doing: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"there is not enough memory to {doing}; nothing that was stored is lost, so free some "
        "memory or raise its limit, and try again"
    )
