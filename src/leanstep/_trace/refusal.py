"""The error for a body that a static graph can't stand for."""


class TraceError(RuntimeError):
    """Its message names what the body did, and what to do instead."""


class ValueNeeded(TraceError):
    """The body has depended on a tensor's values."""


def refusal(cause: str, repair: str, kind: type[TraceError] = TraceError) -> TraceError:
    return kind(f"trace: {cause}. {repair}. No step was taken.")


def unfollowed(name: str, what: str) -> TraceError:
    return refusal(
        f"the function uses {what} (`{name}`), and a graph would keep what this call got from it",
        "Use it outside the function, and pass in what comes from it",
    )


def value_read(how: str) -> TraceError:
    return refusal(
        f"the function reads a tensor's value into Python ({how}), and a graph would keep this "
        "call's value, and any branch taken on it, for ever",
        "Choose with torch.where, or return the tensor and read it outside the function",
        ValueNeeded,
    )
